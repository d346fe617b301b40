"""The datasets of Pendulum-v1 that the shipped offline configs make for themselves."""

from copy import deepcopy
from functools import cache

import gymnasium as gym
import numpy as np


def expert(obs: np.ndarray) -> np.ndarray:
    """Pumps in the energy of the upright position, and balances near it."""
    cos, sin, speed = obs
    if cos > 0.85:
        torque = -12 * np.arctan2(sin, cos) - 2.5 * speed
    else:
        torque = np.copysign(1, speed) * (15 * (1 - cos) - speed**2 / 2)
    return np.array([np.clip(torque, -2, 2)], np.float32)


def demonstrations() -> dict[str, np.ndarray]:
    return deepcopy(_played((True,) * 100))


def mixed() -> dict[str, np.ndarray]:
    """The even episodes are the `expert`'s, and the odd ones random."""
    return deepcopy(_played((True, False) * 100))


@cache
def _played(by_expert: tuple[bool, ...]) -> dict[str, np.ndarray]:
    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for episode, is_expert in enumerate(by_expert):
        obs, timeout = env.reset(seed=None if episode else 0)[0], False
        while not timeout:
            action = expert(obs) if is_expert else env.action_space.sample()
            next_obs, reward, terminal, timeout, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminal, timeout))
            obs = next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
