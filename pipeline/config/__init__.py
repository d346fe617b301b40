"""Loads, overrides and validates configs, and has the types with which an algorithm declares its keys."""

from pipeline.config.loading import load_config
from pipeline.config.schema.exploration import EpsExploration, ScheduledFraction
from pipeline.config.schema.fields import (
    Count,
    Fraction,
    PathOrFunction,
    Positive,
    Rate,
    Real,
    Scheduled,
    ScheduledReal,
    Section,
    Size,
    Weight,
)
from pipeline.config.schema.learning import ActorModel, CriticLearn, CriticModel, ValueLearn
from pipeline.config.schema.multi_agent import TeamSettings
from pipeline.config.schema.off_policy import EpsGreedySettings, OffPolicySettings
from pipeline.config.schema.offline import OfflineSettings
from pipeline.config.schema.on_policy import OnPolicySettings, RolloutSettings
from pipeline.config.sizes import require_memory

__all__ = [
    "ActorModel",
    "Count",
    "CriticLearn",
    "CriticModel",
    "EpsExploration",
    "EpsGreedySettings",
    "Fraction",
    "OffPolicySettings",
    "OfflineSettings",
    "OnPolicySettings",
    "PathOrFunction",
    "Positive",
    "Rate",
    "Real",
    "RolloutSettings",
    "Scheduled",
    "ScheduledFraction",
    "ScheduledReal",
    "Section",
    "Size",
    "TeamSettings",
    "ValueLearn",
    "Weight",
    "load_config",
    "require_memory",
]
