"""Statistics for the scores of a few seeds, after Agarwal et al. (2021)."""

from collections.abc import Sequence

import numpy as np

_RESAMPLES = 10_000


def interquartile_mean(scores: Sequence[float]) -> float:
    """Return the mean without the lowest and the highest quarter, each rounded down to whole scores."""
    return float(_of_rows(np.array([scores], float))[0])


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% percentile interval of the interquartile mean, or None for one score. Order does not matter."""
    if len(scores) < 2:
        return None
    resamples = np.random.default_rng(0).choice(np.sort(np.array(scores, float)), (_RESAMPLES, len(scores)))
    low, high = np.quantile(_of_rows(resamples), [0.025, 0.975], method="inverted_cdf")
    return float(low), float(high)


def _of_rows(rows: np.ndarray) -> np.ndarray:
    count = rows.shape[1]
    return np.asarray(np.sort(rows)[:, count // 4 : count - count // 4].mean(axis=1))
