"""The keys and defaults of each algorithm. A key that several have is described once, where it first appears."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from pipeline.config.schema.common import (
    Cluster,
    Collect,
    Config,
    Env,
    EpsSchedule,
    Hindsight,
    Model,
    OnlineConfig,
    OnlinePolicy,
    Policy,
    Scheduled,
    ScheduledEps,
)
from pipeline.config.schema.fields import (
    Count,
    Fraction,
    ImportPath,
    PathText,
    Positive,
    Rate,
    Real,
    Section,
    Size,
    Weight,
)
from pipeline.config.schema.replay import Replay


class PPOEnv(Env):
    num_envs: Size = 8


class PPOModel(Model):
    activation: Literal["tanh", "relu"] = "tanh"
    log_std_init: Real = 0.0
    """the first log standard deviation of Box actions"""


class PPOCollect(Collect):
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
    """of the critic's loss"""
    entropy_weight: Weight = 0.0
    """of the entropy bonus"""
    normalize_advantage: bool = True
    """within each minibatch"""
    max_grad_norm: Positive | None = 0.5
    """clips the gradient"""


class _PPO(Policy):
    gae_lambda: Fraction = 0.95
    """GAE's lambda; in V-trace, it scales the second ratio"""
    model: PPOModel = Field(default_factory=PPOModel)
    collect: PPOCollect = Field(default_factory=PPOCollect)
    learn: PPOLearn = Field(default_factory=PPOLearn)


class PPO(_PPO, OnlinePolicy):
    pass


class PPOConfig(OnlineConfig):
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


class IMPALA(OnlinePolicy):
    gae_lambda: Fraction = 0.95
    max_rho: Positive = 1.0
    """clips V-trace's first importance ratio"""
    max_c: Positive = 1.0
    """clips the second"""
    model: PPOModel = Field(default_factory=PPOModel)
    collect: IMPALACollect = Field(default_factory=IMPALACollect)
    learn: IMPALALearn = Field(default_factory=IMPALALearn)


class IMPALACluster(Cluster):
    mode: Literal["sync", "async"] = "async"


class IMPALAConfig(OnlineConfig):
    recipe: ImportPath = "middleware.recipes:impala"
    env: PPOEnv
    policy: IMPALA
    cluster: IMPALACluster = Field(default_factory=IMPALACluster)


class A2CCollect(Collect):
    n_sample: Size = 64


class A2C(OnlinePolicy):
    gae_lambda: Fraction = 0.95
    model: PPOModel = Field(default_factory=PPOModel)
    collect: A2CCollect = Field(default_factory=A2CCollect)
    learn: IMPALALearn = Field(default_factory=IMPALALearn)


class A2CConfig(PPOConfig):
    policy: A2C  # type: ignore[assignment]


_BY_NAME = Discriminator(lambda given: "<mapping>" if isinstance(given, dict) else "<name>")


class Team(_PPO):
    modules: Annotated[
        Annotated[Literal["shared", "separate"], Tag("<name>")] | Annotated[dict[str, str], Tag("<mapping>")], _BY_NAME
    ] = "shared"
    """which [agents](multi-agent.md) share a module; a dict leads from each agent to a module's name"""


class TeamConfig(Config):
    recipe: ImportPath = "middleware.recipes:multi_agent"
    env: PPOEnv
    policy: Team


class ReplayModel(Model):
    max_seq_len: Size = 16
    burn_in: Count = 4
    """with memory: steps without a gradient before each sequence"""


class OffPolicy(OnlinePolicy):
    nstep: Size = 1
    """steps in a TD target"""

    @model_validator(mode="after")
    def _sequences_need_smaller_batches(self) -> Self:
        this: Any = self
        if this.model.recurrent and "batch_size" not in this.learn.model_fields_set:
            this.learn.batch_size = 32
        return self


class OffPolicyConfig(OnlineConfig):
    replay: Replay = Field(default_factory=Replay)
    hindsight: Hindsight | None = None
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


class DQNCollect(Collect):
    n_sample: Size = 4


class DQNLearn(Section):
    lr: Scheduled = 1e-3
    batch_size: Size = 64
    update_per_collect: Size = 1
    """updates an iteration"""
    target_update_every: Size = 100
    """updates between copies to the target network"""
    max_grad_norm: Positive | None = 10.0


class DQN(OffPolicy):
    random_collect_size: Count = 1_000
    double: bool = True
    """double Q-learning"""
    eps: ScheduledEps = Field(default_factory=EpsSchedule)
    """the chance of a random action. A schedule's fields have these defaults"""
    model: DQNModel = Field(default_factory=DQNModel)
    collect: DQNCollect = Field(default_factory=DQNCollect)
    learn: DQNLearn = Field(default_factory=DQNLearn)


class DQNConfig(OffPolicyConfig):
    policy: DQN


class C51(DQN):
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
    policy: C51


class QRDQN(DQN):
    atoms: Size = 32


class QRDQNConfig(OffPolicyConfig):
    policy: QRDQN


class SACModel(ReplayModel):
    hidden_sizes: list[Size] = [256, 256]


class Learn(Section):
    lr: Scheduled = 3e-4
    batch_size: Size = 256
    max_grad_norm: Positive | None = None


class CriticLearn(Learn):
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


class SAC(OffPolicy):
    random_collect_size: Count = 100
    model: SACModel = Field(default_factory=SACModel)
    collect: Collect = Field(default_factory=Collect)
    learn: SACLearn = Field(default_factory=SACLearn)


class SACConfig(OffPolicyConfig):
    policy: SAC


class DiscreteSACLearn(SACLearn):
    lr: Scheduled = 1e-3
    batch_size: Size = 64
    tau: Rate = 0.02
    alpha: Weight = 0.05
    entropy_share: Fraction = 0.5
    """without a `target_entropy`, it aims for this share of the most that the allowed actions can have"""


class DiscreteSAC(OffPolicy):
    random_collect_size: Count = 1_000
    model: ReplayModel = Field(default_factory=ReplayModel)
    collect: DQNCollect = Field(default_factory=DQNCollect)
    learn: DiscreteSACLearn = Field(default_factory=DiscreteSACLearn)


class DiscreteSACConfig(OffPolicyConfig):
    policy: DiscreteSAC


class DDPGLearn(CriticLearn):
    lr: Scheduled = 1e-3
    update_per_collect: Size = 1


class DDPG(OffPolicy):
    random_collect_size: Count = 1_000
    noise: Weight = 0.1
    """the standard deviation of exploration, on actions in [-1, 1]"""
    model: SACModel = Field(default_factory=SACModel)
    collect: Collect = Field(default_factory=Collect)
    learn: DDPGLearn = Field(default_factory=DDPGLearn)


class DDPGConfig(OffPolicyConfig):
    policy: DDPG


class TD3Learn(DDPGLearn):
    actor_every: Size = 2
    """updates of the critics for each of the actor and the targets"""
    target_noise: Weight = 0.2
    """the standard deviation of the noise on the target's actions"""
    target_noise_clip: Weight = 0.5
    """the limit of that noise"""


class TD3(DDPG):
    learn: TD3Learn = Field(default_factory=TD3Learn)


class TD3Config(OffPolicyConfig):
    policy: TD3


class OfflineModel(Model):
    hidden_sizes: list[Size] = [256, 256]
    recurrent: None = None


class Offline(Policy):
    model: OfflineModel = Field(default_factory=OfflineModel)
    collect: Collect = Field(default_factory=Collect)


class OfflineConfig(Config):
    recipe: ImportPath = "middleware.recipes:offline"
    dataset: PathText | None = None
    """[what to learn from](offline.md), in place of replay and collection; each update counts as an env step"""


class BCModel(OfflineModel):
    log_std_init: Real = 0.0


class BC(Offline):
    model: BCModel = Field(default_factory=BCModel)
    learn: Learn = Field(default_factory=Learn)


class BCConfig(OfflineConfig):
    policy: BC


class IQLLearn(CriticLearn):
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """of the action values, which the state value is fitted to"""
    beta: Weight = 3.0
    """an action's weight is the exponential of this times its advantage"""
    max_weight: Positive = 100.0
    """the limit of that weight"""


class IQL(Offline):
    learn: IQLLearn = Field(default_factory=IQLLearn)


class IQLConfig(OfflineConfig):
    policy: IQL


class CQLLearn(SoftLearn):
    penalty_weight: Weight = 1.0
    """of the conservative penalty"""
    penalty_samples: Size = 4
    """actions drawn for it, each from the actor and from a uniform"""


class CQL(Offline):
    learn: CQLLearn = Field(default_factory=CQLLearn)


class CQLConfig(OfflineConfig):
    policy: CQL


SCHEMAS: dict[str, type[Config]] = {
    "ppo": PPOConfig,
    "dqn": DQNConfig,
    "sac": SACConfig,
    "impala": IMPALAConfig,
    "a2c": A2CConfig,
    "c51": C51Config,
    "qrdqn": QRDQNConfig,
    "discrete_sac": DiscreteSACConfig,
    "td3": TD3Config,
    "ddpg": DDPGConfig,
    "bc": BCConfig,
    "iql": IQLConfig,
    "cql": CQLConfig,
    "ippo": TeamConfig,
    "mappo": TeamConfig,
}
