"""The classes that `env.type` can name, and the keys that a user's manager adds to the `env` section."""

from typing import Any

from pydantic import ValidationInfo, ValidatorFunctionWrapHandler

from pipeline.config.schema.fields import Section
from pipeline.config.schema.options import constructor_options
from pipeline.config.schema.registry import (
    HERE,
    Registry,
    check_storable,
    closest,
    explain_unknown_option,
    section_with_options,
    worded,
)
from pipeline.kernel.errors import ConfigError

ENV_MANAGERS = Registry(
    "pipeline.envs.manager:EnvManager",
    {
        "serial": "pipeline.envs.managers.serial:SerialEnvManager",
        "parallel": "pipeline.envs.managers.parallel:ParallelEnvManager",
        "async": "pipeline.envs.managers.asynchronous:AsyncEnvManager",
        "vector": "pipeline.envs.managers.vector:VectorEnvManager",
        "batched": "pipeline.envs.managers.batched:BatchedEnvManager",
    },
)
_GIVEN_BY_FACTORY = ("env_num",)  # Besides the first argument, which builds the envs.


def manager_keys(manager: type) -> list[str]:
    """List the keys of `env` that a manager's constructor takes."""
    return [name for name in constructor_options(manager, 1) if name not in _GIVEN_BY_FACTORY]


def with_manager_options(
    section: type[Section], given: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
) -> Any:
    """Validate an `env` section, in which the options of a user's manager are further keys."""
    if not isinstance(given, dict):
        return validate(given)
    own = {key: value for key, value in given.items() if key not in section.model_fields}
    try:
        name = ENV_MANAGERS.checked_name(given.get("type", ENV_MANAGERS.default), f"{HERE}.type")
        is_checked_now = name not in ENV_MANAGERS.short_names and not ENV_MANAGERS.is_put_off(name, info)
        manager = ENV_MANAGERS.find(name, f"{HERE}.type") if is_checked_now else None
    except ConfigError as error:
        raise worded(error) from None
    if name in ENV_MANAGERS.short_names:
        return validate(given | {"type": name})
    checked = validate({key: given[key] for key in given if key not in own} | {"type": name})
    if manager is not None:
        options = section_with_options(Section, manager, 1, (*section.model_fields, *_GIVEN_BY_FACTORY))
        if unknown := [str(key) for key in own if key not in options.model_fields]:
            raise worded("\n".join(_explain_unknown(key, name, manager, options, section) for key in unknown))
        check_storable(values := options.model_validate(own), options.model_fields)
        own = dict(values)
    vars(checked).update(own)
    return checked


def _explain_unknown(key: str, name: str, manager: type, options: type[Section], section: type[Section]) -> str:
    if (near := closest(key, [*options.model_fields, *section.model_fields])) in section.model_fields:
        return f"{HERE}.{key}: unknown key. Did you mean {HERE}.{near}?"
    return explain_unknown_option(key, name, manager, options.model_fields)
