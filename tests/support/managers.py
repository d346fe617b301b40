"""Every env manager, built from a list of factories."""

from functools import partial

import gymnasium as gym

from pipeline.envs import AsyncEnvManager, ParallelEnvManager, SerialEnvManager, VectorEnvManager


def vector(mode, env_fns, **options):
    return VectorEnvManager(lambda: gym.vector.SyncVectorEnv(env_fns, autoreset_mode=mode), len(env_fns), **options)


MANAGERS = {
    "serial": SerialEnvManager,
    "parallel": partial(ParallelEnvManager, envs_per_worker=4),
    "async-shm": partial(AsyncEnvManager, exchange="shm", envs_per_worker=2),
    "async-queue": partial(AsyncEnvManager, exchange="queue", envs_per_worker=4, stack="lazy"),
    "async-threading": partial(AsyncEnvManager, backend="threading"),
    "async-asyncio": partial(AsyncEnvManager, backend="asyncio", stack="maybe_dense"),
    **{f"vector-{mode.name.lower()}": partial(vector, mode) for mode in gym.vector.AutoresetMode},
}
IN_PROCESSES = ["parallel", "async-shm"]


def lanes(contexts):
    """Each env's rows over all iterations, in the order delivered."""
    rows = {}
    for ctx in contexts:
        starts = [0, *(end + 1 for end in ctx.trajectory_end_idx)]
        for env, end in enumerate(ctx.trajectory_end_idx):
            rows.setdefault(env, []).extend(ctx.trajectories[starts[env] : end + 1])
    return rows
