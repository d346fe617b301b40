"""Return and advantage estimates, as pure functions of NumPy arrays."""

import numpy as np


def gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    last: np.ndarray,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """Compute generalised advantage estimates (Schulman et al., 2016). All arrays are [rows], in time order.

    `terminated` marks rows with no future, whose `next_value` is ignored. `last` marks rows that
    the next row does not continue: episode ends of either kind, and collection cuts.
    """
    deltas = (reward + gamma * np.where(terminated, 0.0, next_value.astype(np.float64)) - value).tolist()
    carries = np.where(last | terminated, 0.0, gamma * lam).tolist()
    running = 0.0
    for row in range(len(deltas) - 1, -1, -1):
        running = deltas[row] = deltas[row] + carries[row] * running
    return np.array(deltas, dtype=np.float32)


def vtrace(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    last: np.ndarray,
    gamma: float,
    rho: np.ndarray,
    trace: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute V-trace advantages and value targets (Espeholt et al., 2018). The arrays are as for `gae`.

    `rho` is the clipped importance ratio that weighs each step's error, and `trace` is lambda times
    the one that carries later errors back. The advantages are yet to be weighed by `rho`.
    """
    future = np.where(terminated, 0.0, next_value.astype(np.float64))
    corrections = (rho * (reward + gamma * future - value)).tolist()
    carries = np.where(last | terminated, 0.0, gamma * trace).tolist()
    running = 0.0
    for row in range(len(corrections) - 1, -1, -1):
        running = corrections[row] = corrections[row] + carries[row] * running
    targets = value + np.array(corrections)
    adv = reward + gamma * np.where(last | terminated, future, np.roll(targets, -1)) - value
    return adv.astype(np.float32), targets.astype(np.float32)


def nstep_return(reward: np.ndarray, valid: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute the discounted sum of each window's rewards, and the discount on the value that follows it.

    `reward` and `valid` are [n, batch]; the valid steps of a window come first. Both results are [batch].
    """
    powers = gamma ** np.arange(len(reward) + 1)
    total = powers[:-1] @ np.where(valid, reward, 0.0)
    return total.astype(np.float32), powers[valid.sum(axis=0)].astype(np.float32)
