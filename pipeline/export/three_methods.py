"""Presents an object of a three-method class to the export, which traces its greedy action."""

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from pipeline.connectors import Connectors
from pipeline.data.batch import Batch, to_arrays
from pipeline.kernel.errors import UsageError
from pipeline.policies.masks import Masks
from pipeline.trained.policy import TrainedPolicy


class ThreeMethodPolicy:
    """Has the members of `Policy` that the export reads, with connectors that change nothing."""

    network_was_passed = True

    def __init__(self, trained: TrainedPolicy) -> None:
        self._policy = policy = trained.adapted
        self.cfg, self.observation_space, self.action_space = policy.cfg, policy.observation_space, policy.action_space
        state = policy.initial_state(1)
        has_history = policy.connectors is not None and policy.connectors.at_collection
        if (
            has_history
            or isinstance(state, Batch | dict)
            or not isinstance(self.action_space, spaces.Discrete | spaces.Box)
        ):
            raise UsageError(
                f"{self.cfg.policy.type} can't be exported: without deriving from pipeline.policies.Policy, that takes "
                "Discrete or Box actions, no frame stack, and a state of one tensor at most."
            )
        self.has_memory = state is not None
        self.connectors = Connectors(defaults=False).bind(self.observation_space, self.action_space)
        self.masks = Masks(None, self.observation_space, self.action_space)
        own = [trained.policy, *vars(trained.policy).values()]
        self.model = nn.ModuleList(each for each in own if isinstance(each, nn.Module))

    def initial_state(self, rows: int) -> np.ndarray | None:
        return to_arrays(self._policy.initial_state(rows)) if self.has_memory else None

    def greedy(self, obs: object, mask: Tensor | None, state: Tensor | None) -> tuple[object, object]:
        """Return the greedy action, and the next state if there is one."""
        given = {name: each for name, each in dict(mask=mask, state=state).items() if each is not None}
        output = self._policy.greedy(obs, **given)
        if isinstance(output, Tensor):
            return output, None
        return output["action"], None if state is None else output["next_state"]
