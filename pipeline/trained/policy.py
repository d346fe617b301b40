"""A trained single-agent policy, which acts on one raw observation at a time."""

import copy
from typing import Any

import numpy as np
import torch

from pipeline.connectors.history import History
from pipeline.data import trees
from pipeline.data.batch import to_tensors
from pipeline.data.masks import check_allows_some, choice_sizes, flat_mask
from pipeline.data.spaces import (
    Space,
    allocate,
    children,
    is_composite,
    split_rows,
    write_row,
)
from pipeline.envs.timestep import Ready
from pipeline.kernel.errors import UsageError
from pipeline.policies.acting import PolicyRunner
from pipeline.policies.base import Policy
from pipeline.runs.checkpoints.encoding import encode

_ONLY_ENV = np.zeros(1, int)


class TrainedPolicy:
    """Acts on one raw observation at a time. `policy` is the batched policy underneath."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._runner = PolicyRunner(policy, "greedy", env_num=1)
        self._first = True
        self._last_state: trees.Tree = None
        self._last_kwargs: dict[str, Any] = {}
        self._history = History(policy.connectors.at_collection, 1) if policy.connectors.at_collection else None
        self._last: tuple[trees.Tree, trees.Tree] = None, None  # The latest observation, and the action taken there.

    def act(self, obs: object, *, mask: object = None, agent: object = None, reward: float | None = None) -> Any:
        """Return the greedy action, ready for `env.step`. With a `mask`, it is the best action that the mask allows.

        `reward` is that of the step that led here, for a policy that is given previous rewards.
        """
        if agent is not None and not self.policy.cfg.get("self_play"):
            raise UsageError("This policy was trained for a single agent: leave out agent=.")
        row = self._as_row(obs)
        kwargs = {} if mask is None else {"mask": self._checked_mask(mask)}
        seen = self._remembered(self._history, row, reward)
        output = self._runner.act(Ready(_ONLY_ENV, seen, np.array([self._first])), kwargs)
        self._first, self._last, self._last_state = False, (row, output["action"]), output.get("state")
        self._last_kwargs = kwargs
        return split_rows(self.policy.action_space, output["action"])[0]

    def value(self, obs: object, *, mask: object = None, reward: float | None = None) -> float:
        """Return the critic's estimate, in reward units, for the observation last acted on or for the one after it."""
        row, kwargs = self._as_row(obs), {} if mask is None else {"mask": self._checked_mask(mask)}
        if not self._first and trees.equal(row, self._last[0]):
            kwargs = kwargs or self._last_kwargs
            seen, state = row if self._history is None else self._history.latest(_ONLY_ENV), self._last_state
        else:
            seen = self._remembered(copy.deepcopy(self._history), row, reward)
            state = self._runner.state_for(Ready(_ONLY_ENV, seen, np.array([self._first])))
        return float(self.policy.value(to_tensors(seen), state, **kwargs))

    def reset(self) -> None:
        """Start a new episode, which clears the RNN state and any frame stack."""
        self._first = True

    def state_dict(self) -> dict[str, torch.Tensor]:
        statistics: dict[str, Any] = {}
        encode(self.policy.connectors.state_dict(), statistics, "connectors")
        return dict(self.policy.model.state_dict()) | {name: torch.as_tensor(each) for name, each in statistics.items()}

    def _remembered(self, history: History | None, row: trees.Tree, reward: float | None) -> trees.Tree:
        if history is None:
            return row
        if self._first:
            history.begin(_ONLY_ENV, row)
            return history.latest(_ONLY_ENV)
        if reward is None and any(each.needs_reward for each in self.policy.connectors.at_collection):
            raise UsageError("This policy is shown previous rewards. Pass reward=, or call reset() for a new episode.")
        return history.advance(_ONLY_ENV, row, self._last[1], np.array([reward or 0], np.float32))

    def _as_row(self, obs: object) -> trees.Tree:
        space = self.policy.observation_space
        if not _has_shape_of(space, obs):
            raise UsageError(f"Expected one observation from {space}, but got {obs!r}.")
        row = allocate(space, 1)
        write_row(space, row, 0, obs)
        return row

    def _checked_mask(self, mask: object) -> np.ndarray:
        space = self.policy.action_space
        if not choice_sizes(space):
            raise UsageError(f"A mask has one flag for each Discrete action, but {space} has none. Leave it out.")
        return check_allows_some(flat_mask(space, mask)[None], choice_sizes(space))


def _has_shape_of(space: Space, obs: Any) -> bool:
    if not is_composite(space):
        return bool(np.shape(obs) == space.shape)
    try:
        return all(_has_shape_of(child, obs[key]) for key, child in children(space))
    except (LookupError, TypeError):
        return False
