"""The work that every side does: env, network, batch size and number of updates."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

RELEASE = "b08490f"  # Our previous release: a commit, and the name of the side that runs it.


class CannotRun(Exception):
    """A side lacks something on this machine. The message says what."""


class Peer(NamedTuple):
    """What rlpipe is compared with, and the ratio to reach. Without a `workload` of its own, it runs rlpipe's."""

    side: str
    target: float | None = None
    workload: str | None = None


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
    peers: tuple[Peer, ...]
    epochs: int = 1
    random_steps: int = 0
    threads: int = 1
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def is_atari(self) -> bool:
        return self.env_id.startswith("ALE/")

    @property
    def env_type(self) -> str:
        return str(self.overrides.get("env.type", "serial"))

    @property
    def updates_per_step(self) -> float:
        return self.epochs / self.batch_size if self.algorithm == "ppo" else 1 / self.collect

    def steps_on(self, side: str) -> int:
        """Return the env steps that a side is timed on."""
        # TorchRL is so much slower that a fifth of the steps take as long as all of another peer's.
        return self.steps // 5 if side == "TorchRL" else self.steps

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
    warm_up=2_048, steps=102_400, peers=(Peer("SB3", 7), Peer("SBX"), Peer("TorchRL")),
)  # fmt: skip
_DQN = Workload(
    "dqn", "CartPole-v1", envs=1, collect=4, batch_size=64, hidden_sizes=(64, 64),
    random_steps=1_000, warm_up=2_048, steps=40_000, peers=(Peer("SB3", 12), Peer("SBX")),
    overrides={"policy.double": False},  # The peers have no double Q-learning.
)  # fmt: skip
_SAC = Workload(
    "sac", "Pendulum-v1", envs=1, collect=1, batch_size=256, hidden_sizes=(256, 256),
    random_steps=256, warm_up=300, steps=1_000, peers=(Peer("SB3", 2), Peer("SBX", 1), Peer(RELEASE, 0.95)),
)  # fmt: skip
_HALFCHEETAH = replace(
    _PPO, env_id="HalfCheetah-v5", collect=8 * 256, epochs=10, batch_size=64,
    warm_up=2_048, steps=10_240, peers=(Peer("SB3", 3), Peer("SBX"), Peer(RELEASE, 0.95)),
)  # fmt: skip
_BATCHED = {"env.type": "batched"}
_ATARI = replace(
    _PPO, env_id="ALE/Pong-v5", hidden_sizes=(), warm_up=1_024, steps=2_048, peers=(Peer("SB3", 1.2),),
    overrides=_BATCHED,
)  # fmt: skip
_BUILT_IN_PPO = Peer("rlpipe", 0.8, "ppo-cartpole")


def _changed(workload: Workload, peer: Peer, overrides: dict[str, Any]) -> Workload:
    return replace(workload, peers=(peer,), overrides=workload.overrides | overrides)


WORKLOADS = {
    "ppo-cartpole": _PPO,
    "dqn-cartpole": _DQN,
    "ppo-halfcheetah": _HALFCHEETAH,
    "sac-pendulum": _SAC,
    "sac-pendulum-2": replace(_SAC, threads=2, peers=(Peer("SB3"), Peer("SBX"))),
    "sac-small": replace(
        _SAC, batch_size=100, hidden_sizes=(64, 64), random_steps=100, steps=10_000, peers=(Peer("RLtools", 0.8),)
    ),
    "ppo-atari": _ATARI,
    "ppo-atari-bfloat16": _changed(_ATARI, Peer("SB3", 1.8, "ppo-atari"), {"precision": "bfloat16"}),
    "ppo-cartpole-batched": _changed(replace(_PPO, steps=409_600), Peer("Rejax", 1.2), _BATCHED),
    "ppo-cartpole-256": _changed(
        replace(_PPO, envs=256, collect=256 * 128, warm_up=32_768, steps=655_360), Peer("Rejax", 1.5), _BATCHED
    ),
    # Rejax samples in time that grows with its buffer, so the target is set where it is quickest.
    "dqn-cartpole-batched": _changed(_DQN, Peer("Rejax", 1), _BATCHED | {"replay.size": 2_000}),
    "dqn-cartpole-100k": _changed(_DQN, Peer("Rejax"), _BATCHED | {"replay.size": 100_000}),
    "ppo-pendulum-batched": replace(
        _PPO, env_id="Pendulum-v1", envs=4, collect=4 * 1_024, epochs=2, warm_up=8_192, steps=819_200,
        peers=(Peer("RLtools", 0.8),), overrides=_BATCHED | {"policy.model.activation": "relu"},
    ),
    "ppo-halfcheetah-batched": _changed(_HALFCHEETAH, Peer("rlpipe", 1.3, "ppo-halfcheetah"), _BATCHED),
    "own-model": _changed(
        _PPO, Peer("SB3", 5.5, "ppo-cartpole"), {"policy.model.network": "benchmarks.own_model:Network"}
    ),
    "dqn-layernorm": _changed(
        _DQN, Peer("SB3", 7, "dqn-cartpole"), {"policy.model.network": "benchmarks.own_model:LayerNormQNetwork"}
    ),
    "sac-layernorm": _changed(
        _SAC, Peer("SB3", 2, "sac-pendulum"), {"policy.model.norm": "layer", "policy.model.regularize_actor": False}
    ),
    "ppo-aux-loss": _changed(_PPO, _BUILT_IN_PPO, {"policy.type": "benchmarks.own_model:AuxiliaryLossPPO"}),
    "ppo-adamw": _changed(_PPO, _BUILT_IN_PPO, {"policy.learn.optimizer": "adamw"}),
    # The encoder takes the first hidden layer's place, so that the depth and the widths stay those of the peer.
    "ppo-encoder": _changed(
        _PPO, _BUILT_IN_PPO, {"policy.model.encoder": "benchmarks.own_model:Encoder", "policy.model.hidden_sizes": [64]}
    ),
}  # fmt: skip
