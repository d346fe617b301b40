"""The config keys of the algorithms that learn from replay: the DQN family, SAC, DDPG and TD3."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pipeline.config.schema.common import (
    CollectSettings,
    EpsSchedule,
    Family,
    HindsightSettings,
    ModelSettings,
    OnlineConfig,
    OnlinePolicySettings,
    Scheduled,
    ScheduledEps,
)
from pipeline.config.schema.fields import (
    Count,
    Fraction,
    Positive,
    Rate,
    Real,
    Section,
    Size,
    Weight,
)
from pipeline.config.schema.replay import ReplaySettings


class ReplayModel(ModelSettings):
    max_seq_len: Size = 16
    burn_in: Count = 4
    """with memory: steps without a gradient before each sequence"""


class OffPolicySettings(OnlinePolicySettings):
    nstep: Size = 1
    """steps in a TD target"""

    @model_validator(mode="after")
    def _sequences_need_smaller_batches(self) -> Self:
        this: Any = self
        if this.model.recurrent and "batch_size" not in this.learn.model_fields_set:
            this.learn.batch_size = 32
        return self


class OffPolicyConfig(OnlineConfig):
    family = Family.OFF_POLICY

    replay: ReplaySettings = Field(default_factory=ReplaySettings)
    hindsight: HindsightSettings | None = None
    """`{}` turns [hindsight](algorithms.md#hindsight) on"""

    @model_validator(mode="after")
    def _goals_are_one_agents(self) -> Self:
        if self.hindsight and self.self_play:
            raise ValueError("hindsight does not work with self_play: remove one of them")
        return self


class DQNModel(ReplayModel):
    dueling: bool = False
    """separate heads for the value and the advantages"""
    noisy: bool = False
    """noisy nets; with them, set `policy.eps=0`"""


class DQNCollect(CollectSettings):
    n_sample: Size = 4


class DQNLearn(Section):
    lr: Scheduled = 1e-3
    batch_size: Size = 64
    update_per_collect: Size = 1
    """updates an iteration"""
    target_update_every: Size = 100
    """updates between copies to the target network"""
    max_grad_norm: Positive | None = 10.0


class DQNSettings(OffPolicySettings):
    random_collect_size: Count = 1_000
    double: bool = True
    """double Q-learning"""
    eps: ScheduledEps = Field(default_factory=EpsSchedule)
    """the chance of a random action. A schedule's fields have these defaults"""
    model: DQNModel = Field(default_factory=DQNModel)
    collect: DQNCollect = Field(default_factory=DQNCollect)
    learn: DQNLearn = Field(default_factory=DQNLearn)


class DQNConfig(OffPolicyConfig):
    policy: DQNSettings


class C51Settings(DQNSettings):
    atoms: Annotated[Size, Field(ge=2)] = 101
    """c51's fixed returns, or qrdqn's quantiles"""
    v_min: Real = -100.0
    """the lowest atom"""
    v_max: Real = 100.0
    """the highest atom. The two must span the discounted returns"""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min must lie below v_max")
        return self


class C51Config(OffPolicyConfig):
    policy: C51Settings


class QRDQNSettings(DQNSettings):
    atoms: Size = 32


class QRDQNConfig(OffPolicyConfig):
    policy: QRDQNSettings


class SACModel(ReplayModel):
    hidden_sizes: list[Size] = [256, 256]


class SampledLearn(Section):
    lr: Scheduled = 3e-4
    batch_size: Size = 256
    max_grad_norm: Positive | None = None


class CriticLearn(SampledLearn):
    tau: Rate = 0.005
    """how far an update moves the target networks"""


class SoftLearn(CriticLearn):
    alpha: Weight = 1.0
    """the first temperature; 0 turns the entropy bonus off"""
    auto_alpha: bool = True
    """whether the temperature is learned"""
    target_entropy: Real | None = None
    """`None` is minus the number of action dimensions; in discrete_sac, it follows `entropy_share`"""


class SACLearn(SoftLearn):
    update_per_collect: Size = 1


class SACSettings(OffPolicySettings):
    random_collect_size: Count = 100
    model: SACModel = Field(default_factory=SACModel)
    collect: CollectSettings = Field(default_factory=CollectSettings)
    learn: SACLearn = Field(default_factory=SACLearn)


class SACConfig(OffPolicyConfig):
    policy: SACSettings


class DiscreteSACLearn(SACLearn):
    lr: Scheduled = 1e-3
    batch_size: Size = 64
    tau: Rate = 0.02
    alpha: Weight = 0.05
    entropy_share: Fraction = 0.5
    """without a `target_entropy`, it aims for this share of the most that the allowed actions can have"""


class DiscreteSACSettings(OffPolicySettings):
    random_collect_size: Count = 1_000
    model: ReplayModel = Field(default_factory=ReplayModel)
    collect: DQNCollect = Field(default_factory=DQNCollect)
    learn: DiscreteSACLearn = Field(default_factory=DiscreteSACLearn)


class DiscreteSACConfig(OffPolicyConfig):
    policy: DiscreteSACSettings


class DDPGLearn(CriticLearn):
    lr: Scheduled = 1e-3
    update_per_collect: Size = 1


class DDPGSettings(OffPolicySettings):
    random_collect_size: Count = 1_000
    noise: Weight = 0.1
    """the standard deviation of exploration, on actions in [-1, 1]"""
    model: SACModel = Field(default_factory=SACModel)
    collect: CollectSettings = Field(default_factory=CollectSettings)
    learn: DDPGLearn = Field(default_factory=DDPGLearn)


class DDPGConfig(OffPolicyConfig):
    policy: DDPGSettings


class TD3Learn(DDPGLearn):
    actor_every: Size = 2
    """updates of the critics for each of the actor and the targets"""
    target_noise: Weight = 0.2
    """the standard deviation of the noise on the target's actions"""
    target_noise_clip: Weight = 0.5
    """the limit of that noise"""


class TD3Settings(DDPGSettings):
    learn: TD3Learn = Field(default_factory=TD3Learn)


class TD3Config(OffPolicyConfig):
    policy: TD3Settings
