"""The config keys that all algorithms have, with their types, ranges and defaults. docs/configs.md explains them."""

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
    Real,
    Schedule,
    Section,
    Size,
    Weight,
)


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
    tensorboard: bool = False
    wandb: Kwargs | None = None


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
    cnn: bool = True
    recurrent: Literal["gru", "lstm"] | None = None
    memory_size: Size = 64
    max_seq_len: Size = 32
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
    action_mask: Annotated[str, Field(min_length=1)] | None = "action_mask"


class Config(Section):
    seed: Count = 0
    run_dir: PathText | None = None
    device: Device = "cpu"
    threads: Annotated[Size, Field(le=1024)] | None = 1
    fused: bool = True
    profile: bool = False
    max_env_step: Size = 100_000
    recipe: ImportPath = "middleware.recipes:off_policy"
    env: Env
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    log: Log = Field(default_factory=Log)
    cluster: Cluster = Field(default_factory=Cluster)
    custom: Kwargs = {}


class SelfPlay(Section):
    pool_size: Size = 10
    every: Size = 10_000
    latest_share: Fraction = 0.2


class Hindsight(Section):
    goals: Size = 8
    max_len: Size | None = None


class OnlinePolicy(Policy):
    reward_clip: Positive | None = None


class OnlineConfig(Config):
    """For a single agent that collects."""

    self_play: SelfPlay | None = None
