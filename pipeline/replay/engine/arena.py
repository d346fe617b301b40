"""The arena, in which a buffer's parts keep their state: named arrays, for which zeros mean an empty buffer.

Parts hold nothing else that changes. So saving, reopening and sharing work alike for all of them.
"""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.kernel.errors import UsageError

CHUNK_BYTES = 16 << 20


class Arena:
    """Arrays in this process's RAM. `notes` is what parts need to know beside them, as JSON values."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.arrays: dict[str, np.ndarray] = {}
        self.notes: dict[str, Any] = {}
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.on_new_notes: Callable[[], None] = lambda: None
        self.on_torn_write: Callable[[], None] = lambda: None
        self.on_fork: Callable[[], None] = lambda: None
        self.is_writing: Any = [0]
        self._per_slot: set[str] = set()

    def array(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Return the array of this name. A new one is filled with zeros."""
        present = self.arrays.get(name)
        if present is None or present.shape != tuple(shape) or present.dtype != dtype:
            present = self.arrays[name] = self._allocate(name, tuple(shape), np.dtype(dtype))
        return present

    def per_slot(self, name: str, dtype: DTypeLike, row_shape: Sequence[int] = ()) -> np.ndarray:
        """Return an array with a row for each slot, of which only the slots in use are saved."""
        self._per_slot.add(name)
        return self.array(name, (self.capacity, *row_shape), dtype)

    def counters(self, name: str, count: int) -> Any:
        """Return stored integers as a memoryview, whose items are Python ints and quick to read."""
        return memoryview(self.array(name, (count,), np.int64).data)

    def note(self, key: str, value: Any) -> None:
        self.notes[key] = value

    def require(self, size: int) -> None:
        """Refuse to take on this many more bytes, if they would not fit once they are all written."""
        if size > (free := available_memory()):
            raise self._too_large(size, f"{gigabytes(free)} of memory is available")

    def state_dict(self, used_slots: int) -> dict[str, Any]:
        """Return views of the arrays, not copies."""
        arrays = {
            name: {
                "shape": list(array.shape),
                "chunks": chunks(array[:used_slots] if name in self._per_slot else array),
            }
            for name, array in self.arrays.items()
        }
        return {"notes": dict(self.notes), "arrays": arrays}

    def load_state_dict(self, state: dict[str, Any], used_slots: int) -> None:
        for name in self.arrays.keys() - state["arrays"].keys():
            self.drop(name)
        for name, saved in state["arrays"].items():
            filled = join_into(array := self.array(name, saved["shape"], saved["chunks"][0].dtype), saved["chunks"])
            array[filled:used_slots] = 0
        self.notes = {}
        for key, value in state["notes"].items():
            self.note(key, value)
        self.on_new_notes()

    def close(self) -> None:
        """RAM needs no closing."""

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        try:
            return np.zeros(shape, dtype)
        except (MemoryError, ValueError):
            raise self._too_large(math.prod(shape) * dtype.itemsize, "that much can't be had") from None

    def drop(self, name: str) -> None:
        del self.arrays[name]

    def _too_large(self, size: int, limit: str) -> UsageError:
        return UsageError(
            f"replay.size: {self.capacity:,} rows do not fit in memory: they need {gigabytes(size)}, and {limit}. "
            "Lower it, or keep them on disk with replay.storage=memmap, which is MemmapStorage() in Python."
        )


def chunks(array: np.ndarray) -> list[np.ndarray]:
    """Split an array into one or more chunks, so that a checkpoint need only save those that changed."""
    rows = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    return [array[start : start + rows] for start in range(0, max(1, len(array)), rows)]


def join_into(array: np.ndarray, pieces: Sequence[np.ndarray]) -> int:
    """Copy the pieces to the array's start, and return how many rows they fill."""
    filled = 0
    for piece in pieces:
        array[filled : filled + len(piece)] = piece
        filled += len(piece)
    return filled


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
