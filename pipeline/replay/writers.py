"""Which slots new rows go to."""

import numpy as np


class RingWriter:
    """Fills the slots in order, and then overwrites the oldest row."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.written = 0

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def reserve(self, count: int) -> slice | np.ndarray:
        """The slots for the next `count` rows, at most `capacity`; a slice unless they wrap."""
        start = self.written % self.capacity
        self.written += count
        if start + count <= self.capacity:
            return slice(start, start + count)
        return np.arange(start, start + count) % self.capacity
