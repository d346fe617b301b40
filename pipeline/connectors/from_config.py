"""Builds connectors from a config's `policy.connectors`, or from the description in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from pipeline.config.validation import nearest
from pipeline.connectors.base import Connector, FunctionStage
from pipeline.connectors.policy_pipelines import PIPELINE_NAMES, Connectors
from pipeline.connectors.stages import (
    action_packing,
    actions,
    as_when_acting,
    episodes,
    normalization,
    observations,
    past_steps,
    tensors,
)
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_object

_STOCK = {
    str(each.kind): each
    for module in (actions, action_packing, as_when_acting, episodes, normalization, observations, past_steps, tensors)
    for each in vars(module).values()
    if isinstance(each, type) and issubclass(each, Connector) and each.kind
}


def connectors_from(settings: Mapping[str, Any]) -> Connectors:
    stages = [[_stage(spec, f"policy.connectors.{name}") for spec in settings.get(name, ())] for name in PIPELINE_NAMES]
    return Connectors(*stages, defaults=settings.get("defaults", True))


def _stage(spec: str | Mapping[str, Any], key: str) -> Connector:
    options: dict[str, Any] = {"type": spec} if isinstance(spec, str) else dict(spec)
    name = options.pop("type")
    if name not in _STOCK and ":" not in name:
        raise ConfigError(
            f"{key}: unknown stage {name!r}. Did you mean {nearest(name, _STOCK)!r}? The choices are: "
            f'{", ".join(_STOCK)}, or "module:name".'
        )
    found = _STOCK.get(name) or import_object(name, key)
    try:
        built = found(**options) if options or isinstance(found, type) else found
    except TypeError as error:
        raise ConfigError(f"{key}: can't build {name} from its options: {error}.") from error
    stage = built if isinstance(built, Connector) else FunctionStage(built)
    if name not in _STOCK:
        stage.spec = {"type": name, **options}
    return stage
