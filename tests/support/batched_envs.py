"""Envs for `env.type=batched`: Gymnasium envs to compile, and one that works on whole arrays."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pipeline.envs import BatchedEnv

PULL = 0.25


def pulled(position):
    return position * (1 - PULL)


class Walker(gym.Env):
    """It uses much of what a plain env may: a Dict, a helper, a property, a table, an option and several draws."""

    observation_space = spaces.Dict(
        place=spaces.Box(-9, 9, (2,), np.float32), parts=spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 99, ())])
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    GUSTS = (0.0, 0.1, -0.1, 0.3)

    def __init__(self, pay=1, mode="calm", render_mode=None):
        self.pay, self.mode, self.render_mode = pay, mode, render_mode
        self.prices = np.linspace(0, 1, 1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.normal(size=2), 0
        self.weather = self.np_random.integers(4)
        if options is not None:
            self.place = options["place"]
        return self.observe(), {"note": "fresh"}

    @property
    def distance(self):
        return np.sqrt((self.place**2).sum())

    def observe(self):
        return {"place": np.clip(self.place, -9, 9).astype(np.float32), "parts": (self.weather, np.float32(self.steps))}

    def step(self, action):
        assert self.action_space.contains(action)
        before = self.place
        self.place = pulled(self.place) + action + self.GUSTS[self.weather] * (2 if self.mode == "stormy" else 1)
        self.steps += 1
        self.weather = (self.weather + self.np_random.integers(0, 2, dtype=np.int32)) % 4
        if self.render_mode == "human":
            self.render()
        reward = self.pay * (np.abs(before).sum() - np.abs(self.place).sum()) + self.prices[self.steps]
        return self.observe(), reward, self.distance > 2, self.steps >= 9, dict(steps=self.steps)


class StrictWalker(Walker):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return (
            obs,
            reward - self.np_random.choice([1, 2, 4], p=[0.5, 0.3, 0.2]) * self.np_random.choice(3),
            terminated,
            truncated,
            info,
        )


class Targets(BatchedEnv):
    """Name the observation's sign. An episode ends at the first mistake."""

    observation_space, action_space = spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(2)
    max_episode_steps = 5

    def __init__(self, num_envs, pay=1.0):
        super().__init__(num_envs)
        self.obs, self.pay = np.zeros((num_envs, 1), np.float32), pay

    def reset(self, mask):
        self.obs[mask] = self.random.uniform(-1, 1, 1)[mask]
        return self.obs

    def step(self, action):
        is_right = action == (self.obs[:, 0] > 0)
        self.obs[:] = self.random.uniform(-1, 1, 1)
        return self.obs, self.pay * is_right, ~is_right

    def render(self, env_id):
        return np.full((16, 16, 3), 255 * (self.obs[env_id, 0] > 0), np.uint8)
