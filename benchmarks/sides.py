"""One run of a workload on one library. `python -m benchmarks.sides WORKLOAD SIDE SEED` prints its measurement."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Measurement, Workload

Mark = tuple[int, int, float, float]


def mark(env_steps: int, updates: int) -> Mark:
    return env_steps, updates, time.process_time(), time.perf_counter()


def peak_megabytes() -> float:
    """Not from `getrusage`, whose peak starts at that of the parent process."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def between(first: Mark, last: Mark) -> Measurement:
    steps, updates, cpu, wall = (after - before for before, after in zip(first, last, strict=True))
    return Measurement(int(steps), int(updates), cpu, wall, peak_megabytes())


def run_rlpipe(workload: Workload, seed: int) -> Measurement:
    """The recipe of `rlpipe train`, with its logging and progress display."""
    from pipeline import load_config
    from pipeline.training import composed

    marks, goals = [], [workload.warm_up + workload.steps, workload.warm_up]

    def stopwatch(ctx: Any) -> None:
        if ctx.env_step >= goals[-1]:
            marks.append(mark(ctx.env_step, ctx.train_iter))
            goals.pop()

    with tempfile.TemporaryDirectory() as folder:
        settings = workload.config() | {"max_env_step": goals[0], "seed": seed, "run_dir": folder}
        with composed(load_config({}, settings)) as task:
            task.use(stopwatch).run()
    return between(*marks)


def make_env(workload: Workload, **options: Any) -> Any:
    import gymnasium as gym

    if not workload.is_atari:
        return gym.make(workload.env_id, **options)
    import ale_py

    gym.register_envs(ale_py)
    game = gym.wrappers.AtariPreprocessing(gym.make(workload.env_id, frameskip=1, **options))
    return gym.wrappers.FrameStackObservation(game, 4)


def run_baselines(library: str, workload: Workload, seed: int) -> Measurement:
    """Stable-Baselines3, or SBX, which has its interface."""
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(workload.threads)
    settings: dict[str, Any] = {
        "ppo": dict(n_steps=workload.collect // workload.envs, n_epochs=workload.epochs),
        "dqn": dict(learning_rate=1e-3, target_update_interval=400),
        "sac": {},
    }[workload.algorithm] | dict(batch_size=workload.batch_size, seed=seed, device="cpu")
    if workload.algorithm != "ppo":
        settings |= dict(buffer_size=100_000, learning_starts=workload.random_steps, train_freq=workload.collect)
    model = getattr(__import__(library), workload.algorithm.upper())(
        "CnnPolicy" if workload.is_atari else "MlpPolicy",
        make_vec_env(partial(make_env, workload), workload.envs),
        policy_kwargs=dict(net_arch=list(workload.hidden_sizes)),
        **settings,
    )
    first = mark(model.learn(workload.warm_up).num_timesteps, _updates_of(model.policy))
    model.learn(workload.steps, reset_num_timesteps=False)
    return between(first, mark(model.num_timesteps, _updates_of(model.policy)))


def _updates_of(policy: Any) -> int:
    """As the optimizer counted them."""
    for name in ("qf_state", "actor_state"):
        if hasattr(policy, name):
            return int(getattr(policy, name).step)
    return int(next(iter(getattr(policy, "critic", policy).optimizer.state.values()))["step"])


def _timed(iterations: Iterator[tuple[int, int]], warm_up: int, steps: int) -> Measurement:
    """Time a loop that yields its env steps and updates so far."""
    goals, marks = (warm_up, warm_up + steps), []
    for env_steps, updates in iterations:
        if env_steps >= goals[len(marks)]:
            marks.append(mark(env_steps, updates))
        if len(marks) == 2:
            break
    return between(*marks)


def run_torchrl(workload: Workload, seed: int) -> Measurement:
    from benchmarks.torchrl_ppo import iterations

    return _timed(iterations(workload, seed), workload.warm_up, workload.steps_on("TorchRL"))


def run_rltools(workload: Workload, seed: int) -> Measurement:
    from benchmarks import rltools_ppo, rltools_sac

    iterations = {"ppo": rltools_ppo.iterations, "sac": rltools_sac.iterations}[workload.algorithm]
    return _timed(iterations(workload, seed), workload.warm_up, workload.steps)


def run_rejax(workload: Workload, seed: int) -> Measurement:
    from benchmarks.rejax_training import iterations

    return _timed(iterations(workload, seed), workload.warm_up, workload.steps)


SIDES = {
    "rlpipe": run_rlpipe,
    "SB3": partial(run_baselines, "stable_baselines3"),
    "SBX": partial(run_baselines, "sbx"),
    "TorchRL": run_torchrl,
    "RLtools": run_rltools,
    "Rejax": run_rejax,
}

if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]
    # JAX has no setting for its threads, and spinning ones would count against it.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-chosen.threads :])
    print(json.dumps(SIDES[sys.argv[2]](chosen, int(sys.argv[3]))))
