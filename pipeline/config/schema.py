"""Every config key, with its type, range and default. docs/configs.md explains them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Tag, model_validator

from pipeline.config.fields import (
    BY_SHAPE,
    Count,
    Device,
    Fraction,
    ImportPath,
    Kwargs,
    Named,
    PathText,
    Positive,
    Rate,
    Real,
    Schedule,
    Section,
    Size,
    Weight,
)
from pipeline.config.replay import Replay


class EpsSchedule(Schedule):
    start: Fraction = 1.0
    end: Fraction = 0.05
    fraction: Positive = 0.1


Scheduled = Annotated[Annotated[Positive, Tag("<number>")] | Annotated[Schedule, Tag("<schedule>")], BY_SHAPE]
ScheduledEps = Annotated[Annotated[Fraction, Tag("<number>")] | Annotated[EpsSchedule, Tag("<schedule>")], BY_SHAPE]


class Env(Section):
    id: Annotated[str, Field(min_length=1)]
    kwargs: Kwargs = {}
    per_env_kwargs: list[Kwargs] = []
    wrappers: list[Named] = []
    max_episode_steps: Size | None = None
    device: Device | None = None
    info_keys: list[str] = []
    num_envs: Size = 1
    type: Literal["serial", "parallel", "async", "vector"] = "serial"
    step_timeout: Positive | None = None
    start_timeout: Positive | None = None
    max_restarts: Count = 0
    # None leaves these to the manager, and lets one that has no use for them refuse any other value.
    envs_per_worker: Size | None = None
    worker_affinity: list[list[Count]] | None = None
    init_fn: ImportPath | None = None
    backend: Literal["multiprocessing", "threading", "asyncio"] | None = None
    exchange: Literal["auto", "shm", "queue"] | None = None
    stack: Literal["dense", "maybe_dense", "lazy"] | None = None
    min_get: Size | None = None
    max_get: Size | None = None


class Eval(Section):
    every: Count = 10_000
    episodes: Size = 10
    stop_value: Real | None = None
    num_envs: Size | None = None
    max_episode_steps: Size = 27_000


class Checkpoint(Section):
    every: Count = 100_000
    keep: Size = 3
    replay: bool = True


class Log(Section):
    every: Size = 1_000
    progress: bool = True


class Resources(Section):
    learner: Weight = 0
    collector: Weight = 0
    evaluator: Weight = 0


class Cpus(Resources):
    learner: Weight = 1
    collector: Weight = 1
    evaluator: Weight = 1


class Cluster(Section):
    mode: Literal["sync", "async"] = "sync"
    max_lag: Size = 2
    preemptive_threshold: Fraction | None = None
    collectors: list[Kwargs] = []
    replay: Literal["learner", "direct"] = "learner"
    timeout: Annotated[Positive, Field(ge=3)] = 20.0
    max_restarts: Count = 10
    cpus: Cpus = Field(default_factory=Cpus)
    gpus: Resources = Field(default_factory=Resources)
    slurm: Kwargs = {}


class Model(Section):
    hidden_sizes: list[Size] = [64, 64]
    activation: Literal["tanh", "relu"] = "relu"
    recurrent: None = None
    network: ImportPath | None = None
    kwargs: Kwargs = {}

    @model_validator(mode="after")
    def _kwargs_have_a_taker(self) -> Self:
        if self.kwargs and self.network is None:
            raise ValueError('kwargs go to a network of your own: set policy.model.network to "module:Class"')
        return self


class Collect(Section):
    n_sample: Size = 1
    unroll_len: Size = 1
    n_episode: Size = 8
    compile: bool = False


def _stage(given: Any) -> Any:
    stage = given if isinstance(given, dict) else {"type": given}
    if not isinstance(stage.get("type"), str):
        raise ValueError('a stage is its type, or a dict with "type" and its options')
    return stage


Stages = list[Annotated[Kwargs, BeforeValidator(_stage)]]


class Connectors(Section):
    env_to_model: Stages = []
    model_to_env: Stages = []
    learner: Stages = []
    defaults: Annotated[bool, Tag("<flag>")] | Annotated[list[str], Tag("<names>")] = True


class Policy(Section):
    type: str
    connectors: Connectors = Field(default_factory=Connectors)
    gamma: Fraction = 0.99
    random_collect_size: Count = 0


class Config(Section):
    seed: Count = 0
    run_dir: PathText | None = None
    device: Device = "cpu"
    threads: Annotated[Size, Field(le=1024)] | None = 1
    fused: bool = True
    max_env_step: Size = 100_000
    recipe: ImportPath = "middleware.recipes:off_policy"
    env: Env
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    log: Log = Field(default_factory=Log)
    cluster: Cluster = Field(default_factory=Cluster)
    custom: Kwargs = {}


class PPOEnv(Env):
    num_envs: Size = 8


class PPOModel(Model):
    activation: Literal["tanh", "relu"] = "tanh"
    log_std_init: Real = 0.0


class PPOCollect(Collect):
    n_sample: Size = 2048


class PPOLearn(Section):
    lr: Scheduled = 3e-4
    batch_size: Size = 64
    epochs: Size = 10
    clip_ratio: Scheduled = 0.2
    value_weight: Weight = 0.5
    entropy_weight: Weight = 0.0
    normalize_advantage: bool = True
    max_grad_norm: Positive | None = 0.5


class PPO(Policy):
    gae_lambda: Fraction = 0.95
    model: PPOModel = Field(default_factory=PPOModel)
    collect: PPOCollect = Field(default_factory=PPOCollect)
    learn: PPOLearn = Field(default_factory=PPOLearn)


class PPOConfig(Config):
    recipe: ImportPath = "middleware.recipes:on_policy"
    env: PPOEnv
    policy: PPO


class IMPALACollect(Collect):
    n_sample: Size = 256


class IMPALALearn(Section):
    lr: Scheduled = 1e-3
    batch_size: Size = 4096
    epochs: Size = 1
    value_weight: Weight = 0.5
    entropy_weight: Weight = 0.005
    normalize_advantage: bool = False
    max_grad_norm: Positive | None = 0.5


class IMPALA(Policy):
    gae_lambda: Fraction = 0.95
    max_rho: Positive = 1.0
    max_c: Positive = 1.0
    model: PPOModel = Field(default_factory=PPOModel)
    collect: IMPALACollect = Field(default_factory=IMPALACollect)
    learn: IMPALALearn = Field(default_factory=IMPALALearn)


class IMPALACluster(Cluster):
    mode: Literal["sync", "async"] = "async"


class IMPALAConfig(Config):
    recipe: ImportPath = "middleware.recipes:impala"
    env: PPOEnv
    policy: IMPALA
    cluster: IMPALACluster = Field(default_factory=IMPALACluster)


class DQNModel(Model):
    dueling: bool = False


class DQNCollect(Collect):
    n_sample: Size = 4


class DQNLearn(Section):
    lr: Scheduled = 1e-3
    batch_size: Size = 64
    update_per_collect: Size = 1
    target_update_every: Size = 100
    max_grad_norm: Positive | None = 10.0


class DQN(Policy):
    random_collect_size: Count = 1_000
    nstep: Size = 1
    double: bool = True
    eps: ScheduledEps = Field(default_factory=EpsSchedule)
    model: DQNModel = Field(default_factory=DQNModel)
    collect: DQNCollect = Field(default_factory=DQNCollect)
    learn: DQNLearn = Field(default_factory=DQNLearn)


class DQNConfig(Config):
    policy: DQN
    replay: Replay = Field(default_factory=Replay)


class SACModel(Model):
    hidden_sizes: list[Size] = [256, 256]


class SACLearn(Section):
    lr: Scheduled = 3e-4
    batch_size: Size = 256
    update_per_collect: Size = 1
    tau: Rate = 0.005
    alpha: Weight = 1.0
    auto_alpha: bool = True
    target_entropy: Real | None = None
    max_grad_norm: Positive | None = None


class SAC(Policy):
    random_collect_size: Count = 100
    nstep: Size = 1
    model: SACModel = Field(default_factory=SACModel)
    collect: Collect = Field(default_factory=Collect)
    learn: SACLearn = Field(default_factory=SACLearn)


class SACConfig(Config):
    policy: SAC
    replay: Replay = Field(default_factory=Replay)


SCHEMAS: dict[str, type[Config]] = {"ppo": PPOConfig, "dqn": DQNConfig, "sac": SACConfig, "impala": IMPALAConfig}
