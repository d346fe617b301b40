"""How many runs of a config fit on this machine at once."""

from collections.abc import Sequence

from pipeline.config.validated import Config
from pipeline.envs.factory import manager_kind


def runs_that_fit(cfg: Config, cores: int) -> int:
    threads, env, kind = cfg.threads or cores, cfg.env, manager_kind(cfg.env)
    workers = -(-env.num_envs // (env.envs_per_worker or 1))
    if kind == "parallel":
        if env.envs_per_worker is None and isinstance(env.worker_affinity, Sequence):
            workers = len(env.worker_affinity)
        busy = max(threads, workers)  # The run waits while its workers step.
    elif kind == "async" and env.backend in (None, "multiprocessing"):
        busy = threads + workers
    elif kind == "vector" and env.kwargs.get("vectorization_mode") == "async":
        busy = max(threads, workers)
    else:
        busy = threads
    return max(1, cores // busy)
