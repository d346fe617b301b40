"""Stores each frame of uint8 image observations once, however many stacks in `obs` and `next_obs` hold it.

Frames are matched by content, so this needs no knowledge of the env and can lose nothing.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from pipeline.replay.engine.arena import Arena

_MOST_FRAMES = 16
_SMALLEST_BYTES = 256  # Below this, the bookkeeping would outweigh the saving.
_RECENT = 1 << 18


def is_image(row_shape: Sequence[int], dtype: np.dtype) -> bool:
    return dtype == np.uint8 and len(row_shape) >= 2 and math.prod(frame_shape(row_shape)) >= _SMALLEST_BYTES


def stack_axis(row_shape: Sequence[int]) -> int | None:
    """The axis along which frames may be stacked. Three entries on the last axis are taken for colours."""
    if len(row_shape) >= 3 and row_shape[0] <= _MOST_FRAMES:
        return 0
    if len(row_shape) >= 3 and row_shape[-1] <= _MOST_FRAMES and row_shape[-1] != 3:
        return len(row_shape) - 1
    return None


def frame_shape(row_shape: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(row_shape) if axis != stack_axis(row_shape)]


def frames_per_row(row_shape: Sequence[int]) -> int:
    return math.prod(row_shape) // math.prod(frame_shape(row_shape))


def new_bytes_per_row(columns: Sequence[np.ndarray]) -> int:
    """Estimate a row's new bytes: the frames in which the first `obs` and `next_obs` differ, or else one image."""
    shape, count = columns[0].shape[1:], 0
    if len(columns) == 2 and len(columns[0]):
        one, other = ({frame.tobytes() for frame in _as_stacks(each[:1])[0]} for each in columns)
        count = max(len(one - other), len(other - one))
    return (count or (3 if frames_per_row(shape) % 3 == 0 else 1)) * math.prod(frame_shape(shape))


def _as_stacks(images: np.ndarray) -> np.ndarray:
    axis = stack_axis(images.shape[1:])
    return images[:, None] if axis is None else np.moveaxis(images, axis + 1, 1)


class FramePool:
    """Reference-counted frames in blocks allocated as needed. Rows hold ids in their place; id 0 is all zeros."""

    def __init__(self, arena: Arena, name: str, row_shape: Sequence[int]) -> None:
        self._arena, self._name = arena, name
        self._axis, self._frame_shape = stack_axis(row_shape), frame_shape(row_shape)
        self._width = frames_per_row(row_shape)
        self._block_size = max(16, -(-arena.capacity // 32))
        # How many rows use each frame. For a free one, minus the id of the next free one, or 0.
        self._uses = arena.array(f"{name}.uses", (2 * self._width * arena.capacity + 1,), np.int32)
        self._by_checksum = arena.array(
            f"{name}.recent", (min(_RECENT, 64 + arena.capacity * math.prod(self._frame_shape) // 400),), np.int32
        )
        self._counters = arena.counters(f"{name}.counters", 2)  # The highest id given out, and the first free one.

    def store(self, images: np.ndarray) -> np.ndarray:
        """Store these images, and return their frames' ids as [rows, frames]."""
        stacks = _as_stacks(images)
        ids = [[self._store(frame.astype(np.uint8, copy=False).tobytes()) for frame in stack] for stack in stacks]
        return np.array(ids, np.int32)

    def release(self, ids: np.ndarray) -> None:
        for each in ids[ids > 0].tolist():
            self._uses[each] -= 1
            if self._uses[each] == 0:
                self._uses[each], self._counters[1] = -self._counters[1], each

    def fetch(self, ids: np.ndarray) -> np.ndarray:
        frames = np.empty((ids.size, math.prod(self._frame_shape)), np.uint8)
        for row, each in enumerate(ids.ravel().tolist()):
            frames[row] = self._frame(each) if each else 0
        stacks = frames.reshape(*ids.shape, *self._frame_shape)
        return stacks[:, 0] if self._axis is None else np.ascontiguousarray(np.moveaxis(stacks, 1, self._axis + 1))

    def recount(self, ids: np.ndarray) -> None:
        """Rebuild the reference counts and the free list from the ids that are in use."""
        highest = self._counters[0]
        self._uses[: highest + 1] = np.bincount(ids.ravel(), minlength=highest + 1)
        self._uses[0] = 0
        free = np.flatnonzero(self._uses[: highest + 1] == 0)
        self._uses[free[1:]] = -free[:-1]
        self._counters[1] = int(free[-1])

    def _store(self, content: bytes) -> int:
        place = zlib.crc32(content) % len(self._by_checksum)
        known = int(self._by_checksum[place])
        if self._uses[known] > 0 and self._frame(known).tobytes() == content:
            self._uses[known] += 1
            return known
        new: int = self._counters[1]
        if new:
            self._counters[1] = -int(self._uses[new])
        else:
            new = self._counters[0] = self._counters[0] + 1
        self._frame(new)[:] = np.frombuffer(content, np.uint8)
        self._uses[new], self._by_checksum[place] = 1, new
        return new

    def _frame(self, frame_id: int) -> np.ndarray:
        number, row = divmod(frame_id - 1, self._block_size)
        block = self._arena.arrays.get(name := f"{self._name}.{number}")
        if block is None:
            block = self._arena.array(name, (self._block_size, math.prod(self._frame_shape)), np.uint8)
        frame: np.ndarray = block[row]
        return frame
