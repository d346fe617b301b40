"""Each env's rows in time order, however the envs' writes are interleaved in the ring."""

from collections.abc import Sequence

import numpy as np

NO_ROW = -1


class Lanes:
    """One lane per env, kept as links: `following[slot]` is the slot of that env's next row.

    Lanes share the ring's capacity, so a fast env does not evict its own rows while a slow env's
    slots lie empty. A link points to a newer row and the ring drops the oldest, so none goes stale.
    """

    def __init__(self, capacity: int) -> None:
        self.following = np.full(capacity, NO_ROW, np.int32 if capacity < 2**31 else np.int64)
        self._newest: dict[int, int] = {}  # Lane to row number, counted over all writes.

    def link(self, slots: slice | np.ndarray, first_row: int, lane_ends: Sequence[int]) -> None:
        """Record rows numbered from `first_row`, of which lane i has those up to index `lane_ends[i]`."""
        capacity = len(self.following)
        written = first_row + lane_ends[-1] + 1
        successors = np.arange(first_row % capacity + 1, first_row % capacity + lane_ends[-1] + 2)
        self.following[slots] = successors if type(slots) is slice else successors % capacity
        start = first_row
        for lane, end in enumerate(lane_ends):
            last = first_row + end
            if last < start:
                continue
            previous = self._newest.get(lane)
            if previous is not None and previous >= written - capacity:
                self.following[previous % capacity] = start % capacity
            self.following[last % capacity] = NO_ROW
            self._newest[lane] = last
            start = last + 1
