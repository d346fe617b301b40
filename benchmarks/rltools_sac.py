"""SAC in RLtools on a Gymnasium env."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.rltools_build import link_to_openblas
from benchmarks.workloads import Workload


def iterations(workload: Workload, seed: int) -> Iterator[tuple[int, int]]:
    """Yield the env steps and the updates so far, after each step of RLtools' loop."""
    link_to_openblas()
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
