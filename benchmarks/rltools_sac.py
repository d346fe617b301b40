"""SAC in RLtools on a Gymnasium env. RLtools compiles its C++ on the first run, here against OpenBLAS."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.workloads import CannotRun, Workload


def find_compiler() -> str:
    """Return the C++ compiler, or raise if something that the build needs is missing."""
    if sys.platform != "linux":
        raise CannotRun("this benchmark links it to OpenBLAS only on Linux.")
    if (compiler := shutil.which("g++") or shutil.which("clang++")) is None:
        raise CannotRun("it needs a C++ compiler. Install g++ or clang++.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CannotRun("it needs Python's C headers. Install them, on Debian as python3-dev.")
    return compiler


def _link_to_openblas() -> None:
    """RLtools takes no flags but those in the compiler's name, and looks for a BLAS only as `-lblas`."""
    import scipy_openblas32

    library = Path(scipy_openblas32.get_lib_dir(), scipy_openblas32.get_library(fullname=True))
    # A fixed place, beside RLtools' own cache, because it compiles again whenever the command changes.
    (folder := Path(tempfile.gettempdir(), "rltools", "openblas")).mkdir(parents=True, exist_ok=True)
    (folder / "libblas.so").unlink(missing_ok=True)
    (folder / "libblas.so").symlink_to(library)
    renamed = [f"-Dcblas_{name}=scipy_cblas_{name}" for name in ("sgemm", "dgemm")]
    command = [find_compiler(), *renamed, f"-L{folder}", f"-Wl,-rpath,{library.parent}"]
    os.environ.update(RL_TOOLS_COMPILER=shlex.join(command), RL_TOOLS_DISABLE_MKL="1", OPENBLAS_NUM_THREADS="1")


def iterations(workload: Workload, seed: int) -> Iterator[tuple[int, int]]:
    """Yield the env steps and the updates so far, after each step of RLtools' loop."""
    _link_to_openblas()
    from rltools import SAC

    env_steps = updates = 0

    class Counted(gym.wrappers.RescaleAction):  # RLtools acts in [-1, 1].
        def step(self, action: Any) -> Any:
            nonlocal env_steps
            env_steps += 1
            return self.env.step(self.action(action))

    def make_env() -> gym.Env:
        env = Counted(gym.make(workload.env_id), -1, 1)
        env.reset(seed=seed)
        return env

    (width,), layers = set(workload.hidden_sizes), len(workload.hidden_sizes) + 1
    state = SAC(
        make_env,
        interface_name="rlpipe_bench",
        enable_evaluation=False,
        force_blas=True,  # Or it would fall back, without a word, on products that are many times slower.
        STEP_LIMIT=workload.warm_up + workload.steps,
        N_WARMUP_STEPS=workload.random_steps,
        ACTOR_BATCH_SIZE=workload.batch_size,
        CRITIC_BATCH_SIZE=workload.batch_size,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ACTOR_NUM_LAYERS=layers,
        CRITIC_NUM_LAYERS=layers,
        ACTOR_TRAINING_INTERVAL=workload.collect,
        CRITIC_TRAINING_INTERVAL=workload.collect,
        CRITIC_TARGET_UPDATE_INTERVAL=workload.collect,
        # The defaults of rlpipe and of SB3.
        REPLAY_BUFFER_CAP=100_000,
        OPTIMIZER_ALPHA=3e-4,
        ALPHA=1.0,
    ).State(seed)
    probe = np.full(make_env().observation_space.shape or (), 0.1, np.float32)
    action = state.action(probe)
    while not state.step():
        # RLtools shows no count of its updates, so this is the rule by which its loop makes them.
        is_due = env_steps > workload.random_steps and (env_steps - 1) % workload.collect == 0
        if env_steps <= workload.warm_up:  # Until the clock starts, hold the rule to what the actor does.
            before, action = action, state.action(probe)
            if np.array_equal(before, action) == is_due:
                raise RuntimeError(f"At step {env_steps}, RLtools made {'no' if is_due else 'an unexpected'} update.")
        updates += is_due
        yield env_steps, updates
