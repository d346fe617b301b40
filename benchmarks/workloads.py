"""The work that every side does: env, network, batch size and number of updates."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Measurement(NamedTuple):
    """Of the steps after the warm-up; the memory is the whole process's."""

    env_steps: int
    updates: int
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env_id: str
    envs: int
    collect: int  # Env steps an iteration, of all envs.
    batch_size: int
    hidden_sizes: tuple[int, ...]
    warm_up: int
    steps: int
    targets: dict[str, float | None]  # The peers, and the ratio to reach against each.
    epochs: int = 1
    random_steps: int = 0
    threads: int = 1
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def is_atari(self) -> bool:
        return self.env_id.startswith("ALE/")

    @property
    def updates_per_step(self) -> float:
        return self.epochs / self.batch_size if self.algorithm == "ppo" else 1 / self.collect

    def config(self) -> dict[str, Any]:
        """rlpipe's. What it leaves out has the default."""
        settings = {
            "env.id": self.env_id,
            "env.num_envs": self.envs,
            "policy.type": self.algorithm,
            "policy.model.hidden_sizes": list(self.hidden_sizes),
            "policy.random_collect_size": self.random_steps,
            "policy.collect.n_sample": self.collect,
            "policy.learn.batch_size": self.batch_size,
            "eval.every": 0,
            "threads": self.threads,
        }
        if self.is_atari:
            settings |= {"env.kwargs.frameskip": 1, "env.wrappers": ["pipeline.envs.atari:preprocess"]}
        return settings | ({"policy.learn.epochs": self.epochs} if self.algorithm == "ppo" else {}) | self.overrides


_PPO = Workload(
    "ppo", "CartPole-v1", envs=8, collect=8 * 128, epochs=4, batch_size=256, hidden_sizes=(64, 64),
    warm_up=2_048, steps=102_400, targets={"SB3": 5, "SBX": None, "TorchRL": None},
)  # fmt: skip
_SAC = Workload(
    "sac", "Pendulum-v1", envs=1, collect=1, batch_size=256, hidden_sizes=(256, 256),
    random_steps=256, warm_up=300, steps=1_000, targets={"SB3": 2, "SBX": 1},
)  # fmt: skip
WORKLOADS = {
    "ppo-cartpole": _PPO,
    "dqn-cartpole": Workload(
        "dqn", "CartPole-v1", envs=1, collect=4, batch_size=64, hidden_sizes=(64, 64),
        random_steps=1_000, warm_up=2_048, steps=40_000, targets={"SB3": 8, "SBX": None},
        overrides={"policy.double": False},  # The peers have no double Q-learning.
    ),
    "ppo-halfcheetah": replace(
        _PPO, env_id="HalfCheetah-v5", collect=8 * 256, epochs=10, batch_size=64,
        warm_up=2_048, steps=10_240, targets={"SB3": 3, "SBX": None},
    ),
    "sac-pendulum": _SAC,
    "sac-pendulum-2": replace(_SAC, threads=2, targets={"SB3": None, "SBX": None}),
    "ppo-atari": replace(_PPO, env_id="ALE/Pong-v5", hidden_sizes=(), warm_up=1_024, steps=2_048, targets={"SB3": 1.3}),
    "own-model": replace(
        _PPO, targets={"SB3": 2.5}, overrides={"policy.model.network": "benchmarks.own_model:Network"}
    ),
}  # fmt: skip
