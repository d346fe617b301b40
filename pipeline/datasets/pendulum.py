"""A dataset that the shipped offline configs make for themselves: "pipeline.datasets.pendulum:mixed"."""

from typing import Any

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


def mixed(episodes: int = 200, seed: int = 0) -> dict[str, Any]:
    """Episodes of Pendulum-v1: the even ones are the `expert`'s, and the odd ones random."""
    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(seed)
    for episode in range(episodes):
        obs, timeout = env.reset(seed=None if episode else seed)[0], False
        while not timeout:
            action = env.action_space.sample() if episode % 2 else expert(obs)
            next_obs, reward, terminal, timeout, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminal, timeout))
            obs = next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
