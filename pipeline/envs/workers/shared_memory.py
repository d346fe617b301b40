"""Memory that a manager shares with its worker processes.

It is a file without a name, so it can't outlive them however they end.
"""

import mmap
import os
import time
from typing import NamedTuple

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space, allocate
from pipeline.data.trees import Tree
from pipeline.envs.faults import PHASES, Phase

_ALIGNMENT = 64
_ENV_ID, _PHASE_CODE, _CHANGED_AT = range(3)  # The three float64 values of a `SharedActivity`.
_IDLE = -1.0
_CODES = {phase: float(code) for code, phase in enumerate(PHASES)}


class WorkerActivity(NamedTuple):
    env_id: int
    phase: Phase
    began: float  # In `time.monotonic` seconds.


class SharedActivity:
    """What a worker is doing and since when, which the manager can read even if the worker hangs or is dead."""

    SIZE = 24

    def __init__(self, descriptor: int) -> None:
        self._values = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("d")

    def report(self, env_id: int, phase: Phase) -> None:
        values = self._values
        values[_CHANGED_AT], values[_ENV_ID], values[_PHASE_CODE] = time.monotonic(), env_id, _CODES[phase]

    def report_idle(self) -> None:
        self._values[_CHANGED_AT], self._values[_PHASE_CODE] = time.monotonic(), _IDLE

    @property
    def changed_at(self) -> float:
        return self._values[_CHANGED_AT]

    def read(self) -> WorkerActivity | None:
        """Return what the worker is doing, or None if it is idle."""
        code, env_id, began = self._values[_PHASE_CODE], self._values[_ENV_ID], self._values[_CHANGED_AT]
        return None if code == _IDLE else WorkerActivity(int(env_id), PHASES[int(code)], began)


class StepTables:
    """Arrays with a row for each env's action, observation and reward. The first to map the file sets its size."""

    def __init__(self, descriptor: int, observation_space: Space, action_space: Space, env_num: int) -> None:
        examples = {
            "obs": allocate(observation_space, env_num),
            "action": allocate(action_space, env_num),
            "reward": np.zeros(env_num, np.float32),
        }
        size = sum(_aligned_size(leaf) for _, leaf in trees.leaves(examples))
        if os.fstat(descriptor).st_size == 0:
            os.ftruncate(descriptor, size)
        memory, offset = mmap.mmap(descriptor, size), 0

        def place(leaf: np.ndarray) -> np.ndarray:
            nonlocal offset
            offset += _aligned_size(leaf)
            return np.ndarray(leaf.shape, leaf.dtype, memory, offset - _aligned_size(leaf))

        self.action_space = action_space
        self.obs, self.action, self.reward = trees.map_leaves(place, examples).values()
        self.reward_view = self.reward.data  # A memoryview takes a single number more quickly.

    def copy_obs(self, env_id: int) -> Tree:
        return trees.map_leaves(lambda leaf: leaf[env_id, ...].copy(), self.obs)


def _aligned_size(leaf: np.ndarray) -> int:
    return -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
