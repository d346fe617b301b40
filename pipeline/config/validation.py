"""Checks a config against the schema, and words each problem with its key and the nearest valid choice."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from pipeline.config.algorithms import BUILT_IN, built_in_schemas, schema_for
from pipeline.config.schema.common import ConfigSchema, EnvSettings
from pipeline.config.schema.env_managers import ENV_MANAGERS
from pipeline.config.schema.fields import ScheduleSettings, Section, named
from pipeline.config.schema.registry import HERE, STORED
from pipeline.config.schema.replay import PartSettings
from pipeline.config.sizes import check_limits, check_nesting
from pipeline.kernel.errors import ConfigError

# What other libraries call our keys.
_SYNONYMS = {
    "lr": ["learning_rate"],
    "gamma": ["discount", "discount_factor"],
    "epochs": ["n_epochs", "epoch_per_collect"],
    "n_sample": ["n_steps", "frames_per_batch"],
    "num_envs": ["n_envs", "collector_env_num"],
    "max_env_step": ["total_timesteps", "total_frames"],
    "size": ["buffer_size", "replay_buffer_size", "capacity"],
    "hidden_sizes": ["net_arch"],
    "clip_ratio": ["clip_range"],
    "entropy_weight": ["ent_coef"],
    "value_weight": ["vf_coef"],
    "update_per_collect": ["epochs", "gradient_steps"],
    "random_collect_size": ["learning_starts", "init_random_frames"],
    "eps": ["epsilon"],
    "value_clip": ["clip_range_vf", "vf_clip_param"],
    "adaptive_kl": ["desired_kl"],
    "critics": ["n_critics", "num_critics"],
    "activation": ["activation_fn"],
}
_NEAR_MISS = 0.75  # How alike two names must be for one to be a misspelling of the other.
_ONLY_NONE = {
    "policy.model.recurrent": "{} learns from single steps and has no RNN, so it must be None",
}


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda choice: _similarity(word, choice))


def validate(raw: Mapping[str, Any], schema: type[ConfigSchema] | None = None) -> dict[str, Any]:
    """Check a config, by default against its algorithm's schema. Fill in every default, and each schedule's steps."""
    check_nesting(raw)
    raw = {"env": {}, **raw}
    schema = schema or schema_for(raw)
    algorithm = named(raw["policy"]["type"])
    algorithm = next((short for short, path in BUILT_IN.items() if path == algorithm), algorithm)
    raw["policy"] = {**raw["policy"], "type": algorithm}
    try:
        config = schema.model_validate(raw)
    except ValidationError as error:
        problems = (_explain(problem, str(algorithm), schema) for problem in error.errors())
        raise ConfigError("\n".join(dict.fromkeys(problems))) from None
    complete = dict(_dump(config, config.max_env_step))
    check_limits(complete)
    return complete


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored config, with the defaults of the keys that are newer than the run."""
    config: Any = schema_for(stored).model_validate(stored, extra="ignore", context=STORED)
    if "cnn" not in config.policy.model.model_fields_set:  # Such a run's network flattens its images.
        config.policy.model.cnn = False
    return dict(_dump(config, config.max_env_step))


def own_manager_options(settings: EnvSettings) -> dict[str, Any]:
    """Return the keys that a user's env manager adds to `env`, checked now if a resume had to put that off."""
    if settings.type in ENV_MANAGERS.short_names:
        return {}
    own = {key: value for key, value in dict(settings).items() if key not in EnvSettings.model_fields}
    checked = validate({"env": {"id": "any", "type": settings.type, **own}, "policy": {"type": "ppo"}}, ConfigSchema)[
        "env"
    ]
    return {key: value for key, value in checked.items() if key not in EnvSettings.model_fields}


def valid_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for child in _sections_in(field.annotation):
            yield from valid_keys(child, f"{prefix}{name}.")


def _sections_in(annotation: object) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield from annotation.built_in().values() if issubclass(annotation, PartSettings) else [annotation]
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _dump(section: object, max_env_step: int) -> Any:
    if isinstance(section, list):
        return [_dump(item, max_env_step) for item in section]
    if not isinstance(section, BaseModel):  # A user's key may be of a type such as Enum or Path.
        return section if type(section) in (dict, float, tuple) else to_jsonable_python(section)
    plain = {name: _dump(value, max_env_step) for name, value in section}
    if isinstance(section, ScheduleSettings):
        del plain["fraction"]
        plain["steps"] = section.steps or max(1, round(section.fraction * max_env_step))
    return plain


def _explain(problem: Mapping[str, Any], algorithm: str, schema: type[ConfigSchema]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and not part.startswith("<"))
    kind, value, details = problem["type"], problem["input"], problem.get("ctx", {})
    if kind == "worded":
        return str(problem["msg"]).replace(HERE, key)
    if kind == "extra_forbidden":
        return "\n".join(_explain_unknown(path, algorithm, schema) for path in _leaf_keys(key, value))
    if kind == "missing":
        return f"{key}: required, but not set."
    if kind == "value_error" and key in ("", "policy"):  # About several keys.
        return f"{key or 'config'}: {problem['msg'].removeprefix('Value error, ')}."
    got = f"{key}: got {reprlib.repr(value)}"
    if kind == "model_type":
        inner = _keys_in(key, schema)
        return f"{got}, but this is a section. Set one of its keys: {', '.join(inner)}."
    if kind == "literal_error":
        words = details["expected"].replace(" or ", ", ").split(", ")
        return f"{got}. Did you mean {nearest(repr(value), words)}? The choices are: {', '.join(words)}."
    if kind == "none_required" and key in _ONLY_NONE:
        return f"{got}, but {_ONLY_NONE[key].format(algorithm)}."
    if kind in ("list_type", "dict_type") and isinstance(value, str) and value.startswith(("[", "{")):
        return f"{got}, which can't be read. Inside brackets, quote strings that are not one plain word: 'gpu-a100'."
    if kind == "dict_type" and key == "log.wandb":
        return f"{got}, but expected the arguments of wandb.init. Turn it on with 'log.wandb={{}}', and off with none."
    if kind == "list_type":
        return f"{got}, but expected a list, such as [64,64]."
    if kind == "bool_parsing":
        return f"{got}, but expected true or false."
    message = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if kind == "int_from_float":
        return f"{got}, but it must be a whole number. The nearest is {round(value)}."
    bound = details.get("le", details.get("ge"))
    return f"{got}, but {message}." + ("" if bound is None else f" The nearest valid value is {bound:g}.")


def _leaf_keys(key: str, value: object) -> Iterator[str]:
    """Name `replay.size` rather than `replay`, since that is what the user typed."""
    if isinstance(value, Mapping) and value:
        for name, child in value.items():
            yield from _leaf_keys(f"{key}.{name}", child)
    else:
        yield key


def _explain_unknown(key: str, algorithm: str, schema: type[ConfigSchema]) -> str:
    section, _, typed_name = key.rpartition(".")

    def name_likeness(candidate: str) -> float:
        name = candidate.rpartition(".")[2]
        if sorted(typed_name) == sorted(name):  # Swapped letters make a short name look very different.
            return max(_NEAR_MISS, _similarity(typed_name, name))
        return max(_similarity(typed_name, each) for each in [name, *_SYNONYMS.get(name, [])])

    def likeness(candidate: str) -> float:
        return name_likeness(candidate) + 0.4 * _similarity(section, candidate.rpartition(".")[0])

    near = max((each for each in valid_keys(schema) if name_likeness(each) >= _NEAR_MISS), key=likeness, default=None)
    if owners := [name for name, other in built_in_schemas().items() if key in valid_keys(other)]:
        return (
            f"{key}: {algorithm} has no such key; it belongs to {', '.join(owners)}. Remove it, or change policy.type."
            + (f" The nearest {algorithm} key is {near}." if near else "")
        )
    if near is not None:
        return f"{key}: unknown key. Did you mean {near}?"
    siblings = [each.rpartition(".")[2] for each in _keys_in(section, schema)] if section else []
    advice = f" {section} has: {', '.join(siblings)}." if siblings else ""
    if algorithm not in BUILT_IN and key.startswith("policy."):
        advice += f" To add a key, declare it in the Settings of {algorithm}."
    return f"{key}: unknown key.{advice or ' Settings for your own code go under `custom`.'}"


def _keys_in(section: str, schema: type[ConfigSchema]) -> list[str]:
    return [each for each in dict.fromkeys(valid_keys(schema)) if each.rpartition(".")[0] == section]


def _similarity(left: str, right: str) -> float:
    return difflib.SequenceMatcher(None, left.lower(), right.lower()).ratio()
