"""In a file of its own, so that its workers import no torch."""

import time
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv


class UnevenEnv(CartPoleEnv):
    """CartPole whose steps sleep for an exponentially distributed time, 4 ms on average."""

    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.exponential(0.004))
        return super().step(action)
