"""Each env's rows in time order, however the envs' writes are interleaved in the ring."""

from collections.abc import Sequence

import numpy as np


class Lanes:
    """One lane per env, kept as links from each row to that env's next.

    Lanes share the ring's capacity, so a fast env does not evict its own rows while a slow env's
    slots lie empty. A link points to a newer row and the ring drops the oldest, so none goes stale.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._gaps = np.zeros(capacity, np.min_scalar_type(-capacity - 1))  # Slots ahead; 0 at a lane's end.
        self._newest: dict[int, int] = {}  # Lane to row number, counted over all writes.

    def following(self, slots: np.ndarray) -> np.ndarray:
        """The slot of the same env's next row; for a lane's newest row, its own."""
        return np.asarray((slots + self._gaps.take(slots)) % self._capacity)

    def link(self, slots: slice | np.ndarray, first_row: int, lane_ends: Sequence[int]) -> None:
        """Record rows numbered from `first_row`, of which lane i has those up to index `lane_ends[i]`."""
        oldest_kept = first_row + lane_ends[-1] + 1 - self._capacity
        self._gaps[slots] = 1
        start = first_row
        for lane, end in enumerate(lane_ends):
            last = first_row + end
            if last < start:
                continue
            previous = self._newest.get(lane)
            if previous is not None and previous >= oldest_kept:
                self._gaps[previous % self._capacity] = start - previous
            self._gaps[last % self._capacity] = 0
            self._newest[lane] = last
            start = last + 1
