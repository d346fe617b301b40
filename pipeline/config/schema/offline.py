"""The config keys of the algorithms that learn from a dataset: BC, IQL and CQL."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from pipeline.config.schema.common import (
    CollectSettings,
    ConfigSchema,
    Family,
    ModelSettings,
    PolicySettings,
)
from pipeline.config.schema.fields import (
    ImportPath,
    PathOrFunction,
    Positive,
    Real,
    Size,
    Weight,
)
from pipeline.config.schema.off_policy import CriticLearn, SampledLearn, SoftLearn


class OfflineModel(ModelSettings):
    hidden_sizes: list[Size] = [256, 256]
    recurrent: None = None


class OfflineSettings(PolicySettings):
    model: OfflineModel = Field(default_factory=OfflineModel)
    collect: CollectSettings = Field(default_factory=CollectSettings)


class OfflineConfig(ConfigSchema):
    family = Family.OFFLINE

    recipe: ImportPath = "middleware.recipes:offline"
    dataset: PathOrFunction | None = None
    """[what to learn from](offline.md), in place of replay and collection; each update counts as an env step"""


class BCModel(OfflineModel):
    log_std_init: Real = 0.0


class BCSettings(OfflineSettings):
    model: BCModel = Field(default_factory=BCModel)
    learn: SampledLearn = Field(default_factory=SampledLearn)


class BCConfig(OfflineConfig):
    policy: BCSettings


class IQLLearn(CriticLearn):
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """of the action values, which the state value is fitted to"""
    beta: Weight = 3.0
    """an action's weight is the exponential of this times its advantage"""
    max_weight: Positive = 100.0
    """the limit of that weight"""


class IQLSettings(OfflineSettings):
    learn: IQLLearn = Field(default_factory=IQLLearn)


class IQLConfig(OfflineConfig):
    policy: IQLSettings


class CQLLearn(SoftLearn):
    penalty_weight: Weight = 1.0
    """of the conservative penalty"""
    penalty_samples: Size = 4
    """actions drawn for it, each from the actor and from a uniform"""


class CQLSettings(OfflineSettings):
    learn: CQLLearn = Field(default_factory=CQLLearn)


class CQLConfig(OfflineConfig):
    policy: CQLSettings
