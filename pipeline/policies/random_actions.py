"""Random actions, for warm-up."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pipeline.data.masks import sample_allowed
from pipeline.data.spaces import Space, allocate, leaf_spaces, write_row
from pipeline.data.trees import row_count
from pipeline.policies.acting import resolve_policy
from pipeline.policies.common.masking import Masks


class RandomPolicy:
    """Heeds the masks of the policy that it stands in for, or else those named `action_mask`."""

    stands_in = True  # So it has no weights that a launched run must send.

    def __init__(self, env: Any, seed: int, standing_in_for: Any) -> None:
        self._env, self._standing_in_for = env, standing_in_for
        self._space: Space = copy.deepcopy(env.action_space)  # The env may draw from its own.
        self._space.seed(seed)

    @property
    def connectors(self) -> Any:
        """So that warm-up records observations in the same form."""
        return getattr(resolve_policy(self._standing_in_for), "connectors", None)

    @cached_property
    def masks(self) -> Masks:
        own = getattr(resolve_policy(self._standing_in_for), "masks", None)
        if isinstance(own, Masks):
            return own
        is_as_observed = not getattr(self.connectors, "at_collection", None)
        return Masks("action_mask" if is_as_observed else None, self._env.observation_space, self._space)

    def collect(self, obs: Any, mask: Any = None, **kwargs: Any) -> dict[str, Any]:
        rows, mask = row_count(obs), self.masks.for_acting(obs, mask)
        action = allocate(self._space, rows)
        for row in range(rows):
            member = self._space.sample() if mask is None else sample_allowed(self._space, mask[row])
            write_row(self._space, action, row, member)
        return {"action": action}

    def on_arrays(self, method: str, with_masks: bool = False) -> Any:
        return self.collect

    def reset(self, env_ids: Sequence[int]) -> None:
        pass

    def state_dict(self) -> list[Any]:
        return [space.np_random.bit_generator.state for space in leaf_spaces(self._space)]

    def load_state_dict(self, states: list[Any]) -> None:
        for space, state in zip(leaf_spaces(self._space), states, strict=True):
            space.np_random.bit_generator.state = state
