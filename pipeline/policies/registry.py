"""From `policy.type` to a policy."""

from typing import Any

from torch import nn

from pipeline.connectors import Connectors
from pipeline.envs.spaces import Space
from pipeline.policies.base import Policy
from pipeline.policies.dqn import DQNPolicy
from pipeline.policies.impala import IMPALAPolicy
from pipeline.policies.ppo import PPOPolicy
from pipeline.policies.sac import SACPolicy

_POLICIES: dict[str, type[Policy]] = {
    policy.algorithm: policy for policy in (PPOPolicy, DQNPolicy, SACPolicy, IMPALAPolicy)
}


def make_policy(
    cfg: Any,
    observation_space: Space,
    action_space: Space,
    model: nn.Module | None = None,
    *,
    connectors: Connectors | None = None,
) -> Any:
    """The policy that `cfg.policy.type` names."""
    return _POLICIES[cfg.policy.type](cfg, observation_space, action_space, model, connectors=connectors)
