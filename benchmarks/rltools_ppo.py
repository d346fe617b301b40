"""PPO in RLtools on its own C++ Pendulum."""

import ctypes
import hashlib
from collections.abc import Iterator

import numpy as np

from benchmarks.rltools_build import CACHE, link_to_openblas
from benchmarks.workloads import Workload

# RLtools takes a C++ env as a folder with this header. It shows no count of its steps, so the env keeps one.
_HEADER = """\
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>

extern "C" { long long counted_env_steps = 0; }

namespace rl_tools {
    template <typename SPEC>
    struct CountedPendulum: rl::environments::Pendulum<SPEC> {};

    template <typename DEVICE, typename SPEC, typename PARAMETERS, typename STATE, typename ACTION, typename RNG>
    auto step(DEVICE& device, const CountedPendulum<SPEC>& env, PARAMETERS& parameters, const STATE& state,
              const ACTION& action, STATE& next_state, RNG& rng) {
        counted_env_steps++;
        const rl::environments::Pendulum<SPEC>& pendulum = env;
        return step(device, pendulum, parameters, state, action, next_state, rng);
    }
}

template <typename T, typename TI>
using ENVIRONMENT_FACTORY = rl_tools::CountedPendulum<rl_tools::rl::environments::pendulum::Specification<T, TI>>;
"""


def iterations(workload: Workload, seed: int) -> Iterator[tuple[int, int]]:
    """Yield the env steps and the updates so far, after each iteration of RLtools' loop."""
    link_to_openblas()
    from rltools import PPO

    # Named after the header, since RLtools compiles again only when its command changes.
    folder = CACHE / f"pendulum_{hashlib.sha256(_HEADER.encode()).hexdigest()[:8]}"
    folder.mkdir(exist_ok=True)
    (folder / "environment.h").write_text(_HEADER, encoding="utf-8")
    (width,), layers = set(workload.hidden_sizes), len(workload.hidden_sizes) + 1
    module = PPO(
        {"path": str(folder)},
        interface_name="rlpipe_bench",
        enable_evaluation=False,
        force_blas=True,  # Or it would fall back, without a word, on products that are many times slower.
        TOTAL_STEP_LIMIT=workload.warm_up + workload.steps,
        N_ENVIRONMENTS=workload.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=workload.collect // workload.envs,
        N_EPOCHS=workload.epochs,
        BATCH_SIZE=workload.batch_size,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ACTOR_NUM_LAYERS=layers,
        CRITIC_NUM_LAYERS=layers,
        OPTIMIZER_ALPHA=3e-4,
    )
    state, env_steps = module.State(seed), ctypes.c_longlong.in_dll(ctypes.CDLL(module.__file__), "counted_env_steps")
    probe, updates = np.full(3, 0.1, np.float32), 0
    action = state.action(probe)
    while not state.step():
        if env_steps.value <= workload.warm_up:  # Until the clock starts, see that the actor does learn.
            before, action = action, state.action(probe)
            if np.array_equal(before, action):
                raise RuntimeError(f"At step {env_steps.value}, RLtools made no update.")
        # RLtools shows no count of its updates either, so this is the rule by which its loop makes them.
        updates += workload.epochs * (workload.collect // workload.batch_size)
        yield env_steps.value, updates
