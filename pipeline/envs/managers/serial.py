"""Envs stepped one after another in this process."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from pipeline.data.spaces import conform, split_rows
from pipeline.data.trees import Tree
from pipeline.envs.faults import STEP, Fault
from pipeline.envs.manager import Ready, Timestep
from pipeline.envs.managers.pool import FLOAT32, EnvPool
from pipeline.envs.workers.inline import InlineBackend
from pipeline.envs.workers.runner import ENV_ERRORS


class SerialEnvManager(EnvPool):
    """Takes one factory per env, as in `SerialEnvManager([lambda: gym.make("CartPole-v1")] * 8)`."""

    def _make_backend(self) -> InlineBackend:
        return InlineBackend(self._limits)

    def _launch(self) -> None:
        super()._launch()
        self._runners = self._backend.service.runners
        self._obs_dtype = self.observation_space.dtype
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
        observations, rewards, infos = [], [], []
        for env_id, runner in self._runners.items():
            try:
                outcome: Any = runner.step(members[env_id])
                if outcome[5] is None:
                    observations.append(outcome[0])
                    rewards.append(outcome[1])
                    infos.append(outcome[4])
            except ENV_ERRORS as error:
                outcome = Fault.of(error, STEP)
            outcomes.append(outcome)
        if len(rewards) < self.env_num:
            return self._settle(outcomes, actions)
        obs = self._join(observations) if self._obs_dtype is None else np.array(observations, self._obs_dtype)
        ids, flags = self._ids, self._all_false
        return Timestep(ids, obs, np.array(rewards, FLOAT32), flags, flags, flags, infos, actions, ()), Ready(
            ids, obs, flags
        )
