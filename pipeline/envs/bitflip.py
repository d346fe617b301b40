"""The bit-flipping task of Andrychowicz et al. (2017), as "pipeline.envs.bitflip:BitFlip-v0"."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pipeline.envs.wrappers import StepResult


class BitFlip(gym.Env[Any, Any]):
    """Each action flips a bit. Matching the goal within `bits` steps pays 1, so the mean return is the success rate."""

    def __init__(self, bits: int = 15) -> None:
        parts = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in parts})
        self.action_space, self._bits = spaces.Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps, self._state = 0, np.zeros(self._bits, np.int8)
        self._goal = self._state
        while np.array_equal(self._state, self._goal):
            self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        return self._observe(), {}

    def step(self, action: Any) -> StepResult:
        self._state[action] ^= 1
        self._steps += 1
        is_solved = bool(self.compute_terminated(self._state, self._goal, {}))
        return self._observe(), float(is_solved), is_solved, not is_solved and self._steps == self._bits, {}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info).astype(np.float32)

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)

    def _observe(self) -> dict[str, np.ndarray]:
        parts = {"observation": self._state, "achieved_goal": self._state, "desired_goal": self._goal}
        return {name: bits.copy() for name, bits in parts.items()}


gym.register("BitFlip-v0", entry_point="pipeline.envs.bitflip:BitFlip")
