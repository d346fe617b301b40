"""Builds the policy that `policy.type` names."""

from torch import nn

from pipeline.config.validated import Config
from pipeline.connectors import Connectors
from pipeline.data.spaces import Space
from pipeline.policies.a2c import A2CPolicy
from pipeline.policies.base import Policy
from pipeline.policies.bc import BCPolicy
from pipeline.policies.c51 import C51Policy
from pipeline.policies.cql import CQLPolicy
from pipeline.policies.ddpg import DDPGPolicy
from pipeline.policies.discrete_sac import DiscreteSACPolicy
from pipeline.policies.dqn import DQNPolicy
from pipeline.policies.impala import IMPALAPolicy
from pipeline.policies.ippo import IPPOPolicy
from pipeline.policies.iql import IQLPolicy
from pipeline.policies.mappo import MAPPOPolicy
from pipeline.policies.ppo import PPOPolicy
from pipeline.policies.qrdqn import QRDQNPolicy
from pipeline.policies.sac import SACPolicy
from pipeline.policies.td3 import TD3Policy

_POLICIES: dict[str, type[Policy] | type[IPPOPolicy]] = {
    policy.algorithm: policy
    for policy in (
        *(PPOPolicy, A2CPolicy, IMPALAPolicy),
        *(DQNPolicy, C51Policy, QRDQNPolicy),
        *(SACPolicy, DiscreteSACPolicy, TD3Policy, DDPGPolicy),
        *(BCPolicy, IQLPolicy, CQLPolicy),
        *(IPPOPolicy, MAPPOPolicy),
    )
}


def make_policy(
    cfg: Config,
    observation_space: Space,
    action_space: Space,
    model: nn.Module | None = None,
    *,
    connectors: Connectors | None = None,
) -> Policy | IPPOPolicy:
    """Build the policy that `cfg.policy.type` names. `model` and `connectors` replace those that the config gives."""
    return _POLICIES[cfg.policy.type](cfg, observation_space, action_space, model, connectors=connectors)
