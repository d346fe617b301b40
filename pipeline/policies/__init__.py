"""One file per algorithm."""

from pipeline.policies.dqn import DQNPolicy
from pipeline.policies.impala import IMPALAPolicy
from pipeline.policies.ppo import PPOPolicy
from pipeline.policies.registry import make_policy
from pipeline.policies.sac import SACPolicy

__all__ = ["DQNPolicy", "IMPALAPolicy", "PPOPolicy", "SACPolicy", "make_policy"]
