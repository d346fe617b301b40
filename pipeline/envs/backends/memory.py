"""Memory that a manager shares with its worker processes.

It is a file without a name, so it can't outlive them however they end.
"""

import mmap
import os
import tempfile
import time

import numpy as np

from pipeline import trees
from pipeline.envs.faults import PHASES
from pipeline.envs.spaces import Space, allocate
from pipeline.trees import Tree

_ALIGNMENT = 64
_IDLE = -1.0
_CODES = {phase: float(code) for code, phase in enumerate(PHASES)}


def anonymous_file(size: int = 0) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rlpipe")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class Activity:
    """What a worker is doing and since when, which the manager can read even if the worker hangs or is dead."""

    SIZE = 24

    def __init__(self, descriptor: int) -> None:
        self._values = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("d")

    def report(self, env_id: int, phase: str) -> None:
        values = self._values
        values[2], values[0], values[1] = time.monotonic(), env_id, _CODES[phase]

    def rest(self) -> None:
        self._values[1] = _IDLE

    def read(self) -> tuple[int, str, float] | None:
        """The env, the phase and its start."""
        code, env_id, began = self._values[1], self._values[0], self._values[2]
        return None if code == _IDLE else (int(env_id), PHASES[int(code)], began)


def observation_slots(descriptor: int, space: Space, env_num: int) -> list[Tree]:
    """For each env, an array tree in the file that holds one observation. Sizes the file if it is empty."""
    example = allocate(space, 1)

    def padded(leaf: np.ndarray) -> int:
        return -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT

    size = max(1, env_num * sum(padded(leaf) for _, leaf in trees.leaves(example)))
    if os.fstat(descriptor).st_size == 0:
        os.ftruncate(descriptor, size)
    memory, offset = mmap.mmap(descriptor, size), 0

    def place(leaf: np.ndarray) -> np.ndarray:
        nonlocal offset
        offset += padded(leaf)
        return np.ndarray(leaf.shape[1:], leaf.dtype, memory, offset - padded(leaf))

    return [trees.map_leaves(place, example) for _ in range(env_num)]
