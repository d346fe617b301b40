"""An env's own count of its steps, for the soak test."""

import os
from typing import Any

import gymnasium as gym


class Tally(gym.Wrapper):
    """On closing, appends its count to the file that the environment variable TALLY names."""

    steps = 0

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.env.step(action)

    def close(self) -> None:
        with open(os.environ["TALLY"], "a", encoding="utf-8") as file:
            print(self.steps, file=file)
        self.env.close()
