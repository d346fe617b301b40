"""The mean of several runs' series, with a confidence band."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MOST_POINTS = 200
_RESAMPLES = 2000


@dataclass
class Curve:
    """For each of `steps`, the number of `runs` that reach it, their mean, and its 95% bootstrap interval."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray


def curve_of(series: Sequence[np.ndarray]) -> Curve:
    """Average the series of several runs. Each is [points, 2], as `LoggedRun.series` returns it, and not empty."""
    series = [_thinned(each) for each in series]
    steps = np.unique(np.concatenate([each[:, 0] for each in series]))
    if len(steps) > 2 * MOST_POINTS:
        ends = [each[at, 0] for each in series for at in (0, -1)]
        steps = np.union1d(np.linspace(steps[0], steps[-1], 2 * MOST_POINTS), ends)
    values = np.array([np.interp(steps, *each.T) for each in series])
    reached = np.array([_reaches(each[:, 0], steps) for each in series])
    steps, values, reached = (each[..., reached.any(axis=0)] for each in (steps, values, reached))
    low, high = np.empty((2, len(steps)))
    for present in np.unique(reached, axis=1).T:
        at, count = (present == reached.T).all(axis=1), present.sum()
        weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES) / count
        low[at], high[at] = np.percentile(weights @ values[present][:, at], [2.5, 97.5], axis=0)
    return Curve(steps, values.mean(axis=0, where=reached), low, high, reached.sum(axis=0))


def _thinned(series: np.ndarray) -> np.ndarray:
    if len(series) <= MOST_POINTS:
        return series
    size = -(-len(series) // MOST_POINTS)  # The same everywhere, or one end would look smoother than the other.
    return np.array([series[start : start + size].mean(axis=0) for start in range(0, len(series), size)])


def _reaches(own: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Flag the steps that a run covers, up to half an interval past its ends, as seeds log at different steps."""
    slack = np.median(np.diff(own)) / 2 if len(own) > 1 else 0
    return np.asarray((own[0] - slack <= steps) & (steps <= own[-1] + slack))
