"""The schema of each algorithm, by its `policy.type`.

A key that several algorithms have is described once, where it first appears.
"""

from __future__ import annotations

from pipeline.config.schema.common import (
    ConfigSchema,
)
from pipeline.config.schema.multi_agent import TeamConfig
from pipeline.config.schema.off_policy import (
    C51Config,
    DDPGConfig,
    DiscreteSACConfig,
    DQNConfig,
    QRDQNConfig,
    SACConfig,
    TD3Config,
)
from pipeline.config.schema.offline import BCConfig, CQLConfig, IQLConfig
from pipeline.config.schema.on_policy import A2CConfig, IMPALAConfig, PPOConfig

SCHEMAS: dict[str, type[ConfigSchema]] = {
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
