"""What collection and the env managers cost, each against its baseline in interleaved pairs."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import click
import gymnasium as gym
import numpy as np

from benchmarks.tables import ratio_cells, row, start_table
from benchmarks.uneven import UnevenEnv
from middleware import StepCollector
from pipeline import OnlineRLContext, Task, load_config
from pipeline.envs import AsyncEnvManager, EnvManager, ParallelEnvManager, make_env_manager
from pipeline.policies import PPOPolicy

ENVS = 8
CHEETAHS = [partial(gym.make, "HalfCheetah-v5")] * ENVS
UNEVEN = [UnevenEnv] * ENVS
Rate = Callable[[], float]


def collector_rate(env: EnvManager | None, steps: int, clock: Callable[[], float]) -> float:
    """`StepCollector` with PPO's 64-64 actor, after one collection to warm up."""
    cfg = load_config({"env": {"id": "CartPole-v1"}, "policy": {"type": "ppo", "collect": {"n_sample": 1024}}})
    env = env or make_env_manager(cfg)
    with Task().start(ctx=OnlineRLContext()) as task:
        task.use(StepCollector(cfg, PPOPolicy(cfg, env.observation_space, env.action_space), env)).run(1)
        began, before = clock(), task.ctx.env_step
        task.run(steps // 1024)
        return (task.ctx.env_step - before) / (clock() - began)


def bare_loop_rate(steps: int = 102_400) -> float:
    envs = [gym.make("CartPole-v1") for _ in range(ENVS)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = np.random.default_rng(0).integers(2, size=(steps // ENVS, ENVS))
    began = time.process_time()
    for step in actions:
        for env, action in zip(envs, step, strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
    return steps / (time.process_time() - began)


def cheetahs(kind: str) -> EnvManager:
    env = {"id": "HalfCheetah-v5", "num_envs": ENVS, "type": kind}
    return make_env_manager(load_config({"env": env, "policy": {"type": "ppo"}}))


def stepping_rate(make: Callable[[], Any], steps: int = 3_000, warm_up: int = 200) -> float:
    """A manager or a Gymnasium vector env on random actions, in wall time."""
    actions = np.random.default_rng(0).uniform(-1, 1, (warm_up + steps, ENVS, 6)).astype(np.float32)
    with closing(make()) as env:
        env.reset()
        for action in actions[:warm_up]:
            env.step(action)
        began = time.perf_counter()
        for action in actions[warm_up:]:
            env.step(action)
        return steps * ENVS / (time.perf_counter() - began)


class Comparison(NamedTuple):
    ours: Rate
    baselines: dict[str, tuple[Rate, float]]  # With the ratio to reach.


COMPARISONS = {
    "collect": Comparison(
        partial(collector_rate, None, 102_400, time.process_time), {"a bare `env.step` loop": (bare_loop_rate, 0.5)}
    ),
    "env-parallel": Comparison(
        partial(stepping_rate, partial(cheetahs, "parallel")),
        {
            "our serial manager": (partial(stepping_rate, partial(cheetahs, "serial")), 1.5),
            "`SyncVectorEnv`": (partial(stepping_rate, partial(gym.vector.SyncVectorEnv, CHEETAHS)), 1.5),
            "`AsyncVectorEnv`": (partial(stepping_rate, partial(gym.vector.AsyncVectorEnv, CHEETAHS)), 1.5),
        },
    ),
    "env-async": Comparison(
        lambda: collector_rate(AsyncEnvManager(UNEVEN), 3_072, time.perf_counter),
        {
            "lockstep": (
                lambda: collector_rate(ParallelEnvManager(UNEVEN, envs_per_worker=1), 3_072, time.perf_counter),
                1.5,
            )
        },
    ),
}


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(COMPARISONS)))
@click.option("--pairs", type=click.IntRange(min=1), default=5, show_default=True)
def main(workloads: tuple[str, ...], pairs: int) -> None:
    """Env steps a second. Run it on an idle machine."""
    start_table("workload", "rlpipe", "baseline", "its rate", "ratio", "range", "target")
    for name in workloads or COMPARISONS:
        ours, baselines = COMPARISONS[name]
        rounds = [[ours(), *(rate() for rate, _ in baselines.values())] for _ in range(pairs)]
        own, *others = zip(*rounds, strict=True)
        for (label, (_, target)), theirs in zip(baselines.items(), others, strict=True):
            row(name, f"{median(own):,.0f}", label, f"{median(theirs):,.0f}", *ratio_cells(own, theirs, target))


if __name__ == "__main__":
    main()
