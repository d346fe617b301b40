"""How many runs of a config fit on this machine at once."""

from collections.abc import Sequence
from typing import Any


def runs_that_fit(cfg: Any, cores: int) -> int:
    threads, env = int(cfg.threads or cores), cfg.env
    workers = -(-int(env.num_envs) // int(env.envs_per_worker or 1))
    if env.type == "parallel":
        if env.envs_per_worker is None and isinstance(env.worker_affinity, Sequence):
            workers = len(env.worker_affinity)
        busy = max(threads, workers)  # The run waits while its workers step.
    elif env.type == "async" and env.backend in (None, "multiprocessing"):
        busy = threads + workers
    elif env.type == "vector" and env.kwargs.get("vectorization_mode") == "async":
        busy = max(threads, workers)
    else:
        busy = threads
    return max(1, cores // busy)
