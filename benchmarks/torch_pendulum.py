"""Gymnasium's Pendulum-v1 in torch, as a small stand-in for a GPU simulator."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.envs import BatchedEnv


class Pendulum(BatchedEnv):
    observation_space = spaces.Box(-np.array([1, 1, 8], np.float32), np.array([1, 1, 8], np.float32))
    action_space = spaces.Box(-2, 2, (1,))
    max_episode_steps = 200

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        super().__init__(num_envs, device)
        self.angle = torch.zeros(num_envs, device=device)
        self.speed = torch.zeros(num_envs, device=device)

    def reset(self, mask: Tensor) -> Tensor:
        self.angle = torch.where(mask, self.random.uniform(-math.pi, math.pi), self.angle)
        self.speed = torch.where(mask, self.random.uniform(-1, 1), self.speed)
        return self.observe()

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        torque, upright = action[:, 0], (self.angle + math.pi) % (2 * math.pi) - math.pi
        cost = upright**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        self.speed = (self.speed + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        return self.observe(), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], dim=1)
