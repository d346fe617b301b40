"""The config keys of the on-policy algorithms: PPO, IMPALA and A2C."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from pipeline.config.schema.common import (
    ClusterSettings,
    CollectSettings,
    EnvSettings,
    Family,
    ModelSettings,
    OnlineConfig,
    OnlinePolicySettings,
    PolicySettings,
    Scheduled,
)
from pipeline.config.schema.fields import (
    Fraction,
    ImportPath,
    Positive,
    Real,
    Section,
    Size,
    Weight,
)


class PPOEnv(EnvSettings):
    num_envs: Size = 8


class PPOModel(ModelSettings):
    activation: Literal["tanh", "relu"] = "tanh"
    log_std_init: Real = 0.0
    """the first log standard deviation of Box actions"""


class PPOCollect(CollectSettings):
    n_sample: Size = 2048


class PPOLearn(Section):
    lr: Scheduled = 3e-4
    """the learning rate"""
    batch_size: Size = 64
    """steps in an update. Off-policy with memory, it counts sequences, and is 32 unless set"""
    epochs: Size = 10
    """passes over each iteration's steps"""
    clip_ratio: Scheduled = 0.2
    """how far the probability ratio may move from 1"""
    value_weight: Weight = 0.5
    """the weight of the critic's loss"""
    entropy_weight: Weight = 0.0
    """the weight of the entropy bonus"""
    normalize_advantage: bool = True
    """normalises the advantages within each minibatch"""
    max_grad_norm: Positive | None = 0.5
    """clips the gradient"""


class PPOBaseSettings(PolicySettings):
    gae_lambda: Fraction = 0.95
    """GAE's lambda; in V-trace, it scales the second ratio"""
    model: PPOModel = Field(default_factory=PPOModel)
    collect: PPOCollect = Field(default_factory=PPOCollect)
    learn: PPOLearn = Field(default_factory=PPOLearn)


class PPOSettings(PPOBaseSettings, OnlinePolicySettings):
    pass


class PPOConfig(OnlineConfig):
    family = Family.ON_POLICY

    recipe: ImportPath = "middleware.recipes:on_policy"
    env: PPOEnv
    policy: PPOSettings


class IMPALACollect(CollectSettings):
    n_sample: Size = 256


class IMPALALearn(Section):
    lr: Scheduled = 1e-3
    batch_size: Size = 4096
    epochs: Size = 1
    value_weight: Weight = 0.5
    entropy_weight: Weight = 0.005
    normalize_advantage: bool = False
    max_grad_norm: Positive | None = 0.5


class IMPALASettings(OnlinePolicySettings):
    gae_lambda: Fraction = 0.95
    max_rho: Positive = 1.0
    """V-trace's rho-bar: the upper limit of the importance weights"""
    max_c: Positive = 1.0
    """V-trace's c-bar: the upper limit of the trace coefficients"""
    model: PPOModel = Field(default_factory=PPOModel)
    collect: IMPALACollect = Field(default_factory=IMPALACollect)
    learn: IMPALALearn = Field(default_factory=IMPALALearn)


class IMPALACluster(ClusterSettings):
    mode: Literal["sync", "async"] = "async"


class IMPALAConfig(OnlineConfig):
    family = Family.ON_POLICY

    recipe: ImportPath = "middleware.recipes:impala"
    env: PPOEnv
    policy: IMPALASettings
    cluster: IMPALACluster = Field(default_factory=IMPALACluster)


class A2CCollect(CollectSettings):
    n_sample: Size = 64


class A2CSettings(OnlinePolicySettings):
    gae_lambda: Fraction = 0.95
    model: PPOModel = Field(default_factory=PPOModel)
    collect: A2CCollect = Field(default_factory=A2CCollect)
    learn: IMPALALearn = Field(default_factory=IMPALALearn)


class A2CConfig(PPOConfig):
    policy: A2CSettings  # type: ignore[assignment]
