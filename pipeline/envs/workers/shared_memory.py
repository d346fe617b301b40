"""Memory that a manager shares with its worker processes.

It is a file without a name, so it can't outlive them however they end.
"""

import mmap
import os
import time

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space, allocate
from pipeline.data.trees import Tree
from pipeline.envs.faults import PHASES

_ALIGNMENT = 64
_IDLE = -1.0
_CODES = {phase: float(code) for code, phase in enumerate(PHASES)}


class Activity:
    """What a worker is doing and since when, which the manager can read even if the worker hangs or is dead."""

    SIZE = 24

    def __init__(self, descriptor: int) -> None:
        self._values = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("d")

    def report(self, env_id: int, phase: str) -> None:
        values = self._values
        values[2], values[0], values[1] = time.monotonic(), env_id, _CODES[phase]

    def rest(self) -> None:
        self._values[2], self._values[1] = time.monotonic(), _IDLE

    @property
    def changed_at(self) -> float:
        return self._values[2]

    def read(self) -> tuple[int, str, float] | None:
        """The env, the phase and its start."""
        code, env_id, began = self._values[1], self._values[0], self._values[2]
        return None if code == _IDLE else (int(env_id), PHASES[int(code)], began)


class StepTables:
    """A row for each env: its action, and the observation and reward of its step. Sizes the file if it is empty."""

    def __init__(self, descriptor: int, observation_space: Space, action_space: Space, env_num: int) -> None:
        examples = {
            "obs": allocate(observation_space, env_num),
            "action": allocate(action_space, env_num),
            "reward": np.zeros(env_num, np.float32),
        }
        size = sum(_padded(leaf) for _, leaf in trees.leaves(examples))
        if os.fstat(descriptor).st_size == 0:
            os.ftruncate(descriptor, size)
        memory, offset = mmap.mmap(descriptor, size), 0

        def place(leaf: np.ndarray) -> np.ndarray:
            nonlocal offset
            offset += _padded(leaf)
            return np.ndarray(leaf.shape, leaf.dtype, memory, offset - _padded(leaf))

        self.action_space = action_space
        self.obs, self.action, self.reward = trees.map_leaves(place, examples).values()
        self.reward_view = self.reward.data  # Quicker to write one number to.

    def copy_obs(self, env_id: int) -> Tree:
        return trees.map_leaves(lambda leaf: leaf[env_id, ...].copy(), self.obs)


def _padded(leaf: np.ndarray) -> int:
    return -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
