"""The same work for rlpipe and for Stable-Baselines3: env, network, batch size and number of updates.

`python -m benchmarks.workloads WORKLOAD SIDE SEED` measures one side once and prints JSON.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

WARM_UP_STEPS = 2_048


class Measurement(NamedTuple):
    env_steps: int
    updates: int
    cpu_seconds: float


class Workload(NamedTuple):
    steps: int
    target: float
    config: dict[str, Any]
    make_sb3: Callable[[int], Any]


def _sb3_ppo(seed: int) -> Any:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    # Its default network is the workload's: separate 64-64 tanh actor and critic.
    return PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, n_epochs=4, batch_size=256, seed=seed, device="cpu"
    )


def _sb3_dqn(seed: int) -> Any:
    from stable_baselines3 import DQN

    return DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=1e-3,
        buffer_size=100_000,
        learning_starts=1_000,
        batch_size=64,
        train_freq=4,
        target_update_interval=400,
        policy_kwargs=dict(net_arch=[64, 64]),
        seed=seed,
        device="cpu",
    )


WORKLOADS = {
    "ppo-cartpole": Workload(
        steps=102_400,
        target=5,
        config=dict(
            env=dict(id="CartPole-v1", num_envs=8),
            policy=dict(type="ppo", collect=dict(n_sample=8 * 128), learn=dict(epochs=4, batch_size=256)),
        ),
        make_sb3=_sb3_ppo,
    ),
    "dqn-cartpole": Workload(
        steps=40_000,
        target=8,
        config=dict(
            env=dict(id="CartPole-v1"),
            # Stable-Baselines3 has no double Q-learning.
            policy=dict(type="dqn", double=False, collect=dict(n_sample=4), learn=dict(batch_size=64)),
        ),
        make_sb3=_sb3_dqn,
    ),
}


def run_rlpipe(workload: Workload, steps: int, seed: int) -> Measurement:
    """Times all that `rlpipe train` does after reading the config: set-up, logging and the checkpoint too."""
    from pipeline import load_config
    from pipeline.training import train

    with tempfile.TemporaryDirectory() as folder:
        cfg = load_config(workload.config, {"max_env_step": steps, "seed": seed, "run_dir": folder, "eval.every": 0})
        began = time.process_time()
        summary = train(cfg)
        return Measurement(summary["env_step"], summary["train_iter"], time.process_time() - began)


def run_sb3(workload: Workload, steps: int, seed: int) -> Measurement:
    """Times `learn` alone."""
    import torch

    torch.set_num_threads(1)
    model = workload.make_sb3(seed)
    began = time.process_time()
    model.learn(steps)
    seconds = time.process_time() - began
    updates = int(next(iter(model.policy.optimizer.state.values()))["step"])
    return Measurement(model.num_timesteps, updates, seconds)


SIDES = {"rlpipe": run_rlpipe, "sb3": run_sb3}

if __name__ == "__main__":
    chosen, run, run_seed = WORKLOADS[sys.argv[1]], SIDES[sys.argv[2]], int(sys.argv[3])
    run(chosen, WARM_UP_STEPS, run_seed)
    print(json.dumps(run(chosen, chosen.steps, run_seed)))
