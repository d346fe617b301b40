"""Envs stepped one after another in this process."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from pipeline.envs.backends.inline import InlineBackend
from pipeline.envs.faults import STEP, Fault
from pipeline.envs.manager import Ready, Timestep
from pipeline.envs.pool import EnvPool
from pipeline.envs.runner import ENV_ERRORS
from pipeline.envs.spaces import conform, split_rows
from pipeline.trees import Tree


class SerialEnvManager(EnvPool):
    """Takes one factory per env, as in `SerialEnvManager([lambda: gym.make("CartPole-v1")] * 8)`."""

    def _make_backend(self) -> InlineBackend:
        return InlineBackend(self._limits)

    def _launch(self) -> None:
        super()._launch()
        self._runners = self._backend.service.runners
        self._is_timed = self._limits.step_timeout is not None
        # Discrete actions of this shape and dtype can go to the envs as they are.
        space = self.action_space
        self._plain_actions = ((self.env_num,), space.dtype) if isinstance(space, Discrete) else None

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        """What the base class does, without its requests and replies, which cost as much as a cheap env."""
        if self._is_timed:
            return super()._step(ready, actions)
        members: Any = actions
        if type(actions) is not np.ndarray or (actions.shape, actions.dtype) != self._plain_actions:
            actions = conform(self.action_space, actions, self.env_num)
            members = split_rows(self.action_space, actions)
        outcomes: list[Any] = []
        is_plain, runners = True, self._runners
        for env_id in range(self.env_num):
            try:
                outcomes.append(outcome := runners[env_id].step(members[env_id]))
                if outcome[5] is not None:
                    is_plain = False
            except ENV_ERRORS as error:
                outcomes.append(Fault.of(error, STEP))
                is_plain = False
        if not is_plain:
            return self._settle(dict(enumerate(outcomes)), actions)
        timestep = self._timestep(self._ids, outcomes, actions)
        return timestep, Ready(self._ids, timestep.obs, self._all_false)
