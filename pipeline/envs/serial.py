"""Envs stepped one after another in this process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.manager import EnvManager, Ready, Timestep
from pipeline.envs.spaces import Space, allocate, conform, split_rows, write_row
from pipeline.errors import UsageError
from pipeline.trees import Tree, map_leaves

EnvFactory = Callable[[], gym.Env[Any, Any]]


class SerialEnvManager(EnvManager):
    """Takes one factory per env, as in `SerialEnvManager([lambda: gym.make("CartPole-v1")] * 8)`."""

    def __init__(self, env_fns: Sequence[EnvFactory]) -> None:
        super().__init__(len(env_fns))
        if not all(map(callable, env_fns)):
            raise UsageError("An env manager takes functions that build envs, such as lambda: gym.make(...).")
        self._factories = list(env_fns)
        self._envs: list[gym.Env[Any, Any]] = []
        # Handed out in many steps, so they are read-only.
        self._ids, self._all_false = np.arange(self.env_num), np.zeros(self.env_num, bool)
        self._ids.flags.writeable = self._all_false.flags.writeable = False

    def _read_spaces(self) -> tuple[Space, Space]:
        if self._envs:
            return self._envs[0].observation_space, self._envs[0].action_space
        with closing(self._factories[0]()) as env:
            return env.observation_space, env.action_space

    def _launch(self) -> None:
        for index, factory in enumerate(self._factories):
            env = factory()
            if any(env.unwrapped is other.unwrapped for other in self._envs):
                raise UsageError(
                    f"The factory of env {index} returned an env that is in use. Build a new one each call."
                )
            self._envs.append(env)

    def _reset(self) -> Ready:
        obs = allocate(self.observation_space, self.env_num)
        for index in range(self.env_num):
            self._reset_into(obs, index)
        return Ready(self._ids, obs, np.ones(self.env_num, bool))

    def _reset_into(self, obs: Tree, index: int) -> None:
        first_obs, _ = self._envs[index].reset(seed=self._take_seed(index))
        write_row(self.observation_space, obs, index, first_obs)

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        observation_space, action_space = self._spaces
        count = self.env_num
        members = split_rows(action_space, conform(action_space, actions, count))
        obs = allocate(observation_space, count)
        is_array = type(obs) is not dict
        reward = np.empty(count)
        infos, endings = [], []
        for index, env in enumerate(self._envs):
            observation, reward[index], is_terminal, is_cut, info = env.step(members[index])
            if is_array:
                obs[index] = observation
            else:
                write_row(observation_space, obs, index, observation)
            infos.append(info)
            if is_terminal or is_cut:
                endings.append((index, is_terminal, is_cut))
        ready_obs = obs.copy() if is_array else map_leaves(np.copy, obs)
        terminated = truncated = done = self._all_false
        if endings:
            terminated, truncated, done = np.zeros((3, count), bool)
            for index, is_terminal, is_cut in endings:
                terminated[index], truncated[index], done[index] = is_terminal, is_cut, True
                self._reset_into(ready_obs, index)
        return Timestep(self._ids, obs, reward, terminated, truncated, done, infos), Ready(self._ids, ready_obs, done)

    def _close(self) -> None:
        envs, self._envs = self._envs, []
        with ExitStack() as cleanup:
            for env in envs:
                cleanup.callback(env.close)
