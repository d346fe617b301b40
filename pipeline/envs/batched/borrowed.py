"""Lends training's envs to an evaluation, for a simulator that allows one instance in a process."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.data.trees import Tree, map_nested
from pipeline.envs.batched.base import BatchedEnv, Outcome, on_arrays
from pipeline.kernel.errors import ConfigError, log


class BorrowedEnvs(BatchedEnv):
    """The first `num_envs` envs of a running `BatchedEnv`. Its others are given the same actions, and ignored.

    `give_back` restores its state; or if it can't save one, calls `restart_owner`, which returns whether that has cut
    any episodes.
    """

    def __init__(self, num_envs: int, lender: BatchedEnv, restart_owner: Callable[[], bool]) -> None:
        if num_envs > lender.num_envs:
            raise ConfigError(
                f"eval.num_envs: {type(lender).__name__} allows one instance in a process, so evaluation uses "
                f"training's {lender.num_envs} envs, and can't have {num_envs}. Lower it."
            )
        super().__init__(num_envs)
        self.observation_space, self.action_space = lender.observation_space, lender.action_space
        self.max_episode_steps = self._owners_limit = lender.max_episode_steps
        self._lender, self._restart_owner, self._rows = lender, restart_owner, np.arange(lender.num_envs) % num_envs
        self._owners_state: dict[str, Any] | None = None  # While the envs are borrowed.
        self._has_warned = False

    def restart(self, seeds: Sequence[int] | None) -> Tree:
        if self._owners_state is None:
            self._owners_state = copy.deepcopy(self._lender.state_dict())
            self._owners_limit = self._lender.max_episode_steps
        if self._owners_limit is None:
            self._lender.max_episode_steps = self.max_episode_steps
        all_seeds = None if seeds is None else [seeds[row] for row in self._rows.tolist()]
        return self._own_rows(on_arrays(self._lender, self._lender.restart)(all_seeds))

    def advance(self, action: Tree) -> Outcome:
        outcome = on_arrays(self._lender, self._lender.advance)(map_nested(lambda leaf: leaf[self._rows], action))
        return Outcome(*self._own_rows(outcome[:5]))

    def give_back(self) -> None:
        if (state := self._owners_state) is None:
            return
        self._owners_state = None
        if self._owners_limit is None:
            self._lender.max_episode_steps = None
        if state:
            self._lender.load_state_dict(state)
        elif self._restart_owner() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s allows one instance in a process and can't save its state, so each evaluation cuts training's "
                "episodes. Keep eval.every large, or set it to 0 and use `rlpipe eval` afterwards.",
                type(self._lender).__name__,
            )

    def state_dict(self) -> dict[str, Any]:
        return {}  # It is the owner's to save.

    def _own_rows(self, values: Tree) -> Tree:
        return map_nested(lambda leaf: leaf[: self.num_envs].copy(), values)
