"""Draws slots in proportion to their weights, in time that grows with the logarithm of their number."""

import numpy as np

from pipeline.replay.engine.arena import Arena


class SumTree:
    """A sum tree over the slots' weights. Given a `floor`, it also tracks the lowest weight above that."""

    def __init__(self, arena: Arena, name: str, floor: float | None = None) -> None:
        from pipeline.replay.engine import tree_kernels  # Imported late, because it loads numba.

        self.kernels = tree_kernels
        fan_out, nodes, sizes = self.kernels.FAN_OUT, arena.capacity, list[int]()
        while nodes > 1 or not sizes:
            nodes = -(-nodes // fan_out)
            sizes.insert(0, nodes * fan_out)
        self._starts = np.cumsum([0, fan_out, *sizes[:-1]])
        self._sums = arena.array(f"{name}.sums", (fan_out + sum(sizes),), np.float64)
        self._lows = arena.array(f"{name}.lows", (0 if floor is None else int(self._starts[-1]),), np.float64)
        self._floor = floor or 0.0
        self.weights = self._sums[self._starts[-1] :]

    @property
    def total(self) -> float:
        return float(self._sums[0])

    @property
    def lowest(self) -> float:
        """The lowest weight above the floor, or infinity if there is none."""
        return self._lows.item(0) or np.inf

    def set(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        weights = (
            np.asarray(weights, np.float64) if type(weights) is np.ndarray else np.full(len(slots), weights, np.float64)
        )
        self.kernels.set_leaves(self._sums, self._lows, self._starts, self._floor, slots, weights)

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        """Draw a slot for each random number in [0, 1)."""
        slots = np.zeros(len(fractions), np.int64)
        self.kernels.find_leaves(self._sums, self._starts, fractions * self.total, slots)
        return slots

    def pop(self, fractions: np.ndarray) -> np.ndarray:
        """Draw slots without replacement, setting each one's weight to 0."""
        slots = np.empty(len(fractions), np.int64)
        self.kernels.pop_leaves(self._sums, self._starts, fractions, slots)
        return slots

    def clear(self) -> None:
        self._sums[:] = self._lows[:] = 0
