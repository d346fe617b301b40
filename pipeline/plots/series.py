"""A metric's values over env steps, in memory that does not grow with the log."""

import numpy as np

_MOST_BINS = 1 << 14  # Far more than a plot shows.


class BoundedSeries:
    """Keeps each point while they are few, and then the means of 2, 4, 8 and more points in a row."""

    def __init__(self) -> None:
        self._bins: list[tuple[float, float]] = []  # The mean step and the mean value of each.
        self._bin_size = 1
        self._filling: list[tuple[float, float]] = []

    def add(self, step: float, value: float) -> None:
        """Add a point. It replaces the one before if that has the same step."""
        if self._filling and self._filling[-1][0] == step:
            self._filling.pop()
        elif len(self._filling) == self._bin_size:
            self._bins.append(_mean(self._filling))
            self._filling = []
            if len(self._bins) == _MOST_BINS:
                self._bins = [_mean(self._bins[at : at + 2]) for at in range(0, _MOST_BINS, 2)]
                self._bin_size *= 2
        self._filling.append((step, value))

    def points(self) -> np.ndarray:
        """Return [points, 2]: each env step, in order, and the value there."""
        by_step = dict([*self._bins, _mean(self._filling)] if self._filling else [])
        return np.array(sorted(by_step.items()), float).reshape(-1, 2)


def _mean(points: list[tuple[float, float]]) -> tuple[float, float]:
    return sum(step for step, _ in points) / len(points), sum(value / len(points) for _, value in points)
