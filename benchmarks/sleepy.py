"""A CartPole that stands for a slow simulator."""

import time
from typing import Any

import gymnasium as gym


class Sleepy(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.010)
        return self.env.step(action)
