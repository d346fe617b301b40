"""How many runs of a config fit on this machine at once."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def usable_cores() -> int:
    """Those that this process may run on, or a container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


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
