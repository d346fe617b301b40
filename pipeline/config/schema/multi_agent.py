"""The config keys of the multi-agent algorithms: IPPO and MAPPO."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Discriminator, Tag

from pipeline.config.schema.common import (
    ConfigSchema,
    Family,
)
from pipeline.config.schema.fields import (
    ImportPath,
)
from pipeline.config.schema.on_policy import PPOBaseSettings, PPOEnv

_BY_NAME = Discriminator(lambda given: "<mapping>" if isinstance(given, dict) else "<name>")


class TeamSettings(PPOBaseSettings):
    modules: Annotated[
        Annotated[Literal["shared", "separate"], Tag("<name>")] | Annotated[dict[str, str], Tag("<mapping>")], _BY_NAME
    ] = "shared"
    """which [agents](multi-agent.md) share a module; a dict leads from each agent to a module's name"""


class TeamConfig(ConfigSchema):
    family = Family.MULTI_AGENT

    recipe: ImportPath = "middleware.recipes:multi_agent"
    env: PPOEnv
    policy: TeamSettings
