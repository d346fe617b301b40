"""Envs stepped one after another in this process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.manager import EnvManager, Episode, Ready, Timestep
from pipeline.envs.spaces import Space, allocate, conform, split_rows, write_row
from pipeline.errors import UsageError
from pipeline.trees import Tree, map_leaves

EnvFactory = Callable[[], gym.Env[Any, Any]]

_FLOAT32 = np.dtype(np.float32)


class SerialEnvManager(EnvManager):
    """Takes one factory per env, as in `SerialEnvManager([lambda: gym.make("CartPole-v1")] * 8)`."""

    def __init__(self, env_fns: Sequence[EnvFactory]) -> None:
        super().__init__(len(env_fns))
        if not all(map(callable, env_fns)):
            raise UsageError("An env manager takes functions that build envs, such as lambda: gym.make(...).")
        self._factories = list(env_fns)
        self._envs: list[gym.Env[Any, Any]] = []
        self._discrete_layout: object = None
        self._steps = 0
        self._started_at = [0] * self.env_num
        self._totals = [0.0] * self.env_num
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
        if isinstance(self.action_space, gym.spaces.Discrete):  # Such actions can go to the envs as they are.
            self._discrete_layout = ((self.env_num,), self.action_space.dtype)

    def _reset(self) -> Ready:
        obs = allocate(self.observation_space, self.env_num)
        for index in range(self.env_num):
            self._reset_into(obs, index)
        return Ready(self._ids, obs, np.ones(self.env_num, bool))

    def _reset_into(self, obs: Tree, index: int) -> None:
        first_obs, _ = self._envs[index].reset(seed=self._take_seed(index))
        write_row(self.observation_space, obs, index, first_obs)
        self._totals[index], self._started_at[index] = 0.0, self._steps

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        count = self.env_num
        members: Any
        if type(actions) is np.ndarray and (actions.shape, actions.dtype) == self._discrete_layout:
            action = members = actions
        else:
            action = conform(self.action_space, actions, count)
            members = split_rows(self.action_space, action)
        is_array = type(ready.obs) is not dict
        obs = np.empty(ready.obs.shape, ready.obs.dtype) if is_array else allocate(self.observation_space, count)
        totals = self._totals
        rewards, infos, endings = [], [], []
        for index, env in enumerate(self._envs):
            observation, paid, is_terminal, is_cut, info = env.step(members[index])
            if is_array:
                obs[index] = observation
            else:
                write_row(self.observation_space, obs, index, observation)
            rewards.append(paid := float(paid))
            totals[index] += paid
            infos.append(info)
            if is_terminal or is_cut:
                endings.append((index, is_terminal, is_cut))
        self._steps += 1
        reward = np.array(rewards, _FLOAT32)
        ready_obs = obs
        terminated = truncated = done = self._all_false
        finished = []
        if endings:
            ready_obs = map_leaves(np.copy, obs)
            terminated, truncated, done = np.zeros((3, count), bool)
            for index, is_terminal, is_cut in endings:
                terminated[index], truncated[index], done[index] = is_terminal, is_cut, True
                finished.append(Episode(index, totals[index], self._steps - self._started_at[index]))
                self._reset_into(ready_obs, index)
        timestep = Timestep(self._ids, obs, reward, terminated, truncated, done, infos, action, finished)
        return timestep, Ready(self._ids, ready_obs, done)

    def _close(self) -> None:
        envs, self._envs = self._envs, []
        with ExitStack() as cleanup:
            for env in envs:
                cleanup.callback(env.close)
