"""`dotted.key=value` overrides."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from pipeline.config.schema.common import EnvSettings
from pipeline.config.schema.env_managers import ENV_MANAGERS
from pipeline.config.schema.replay import REPLAY_PARTS
from pipeline.config.sizes import MOST_LEVELS, check_nesting, too_deep
from pipeline.config.typed_values import parse_value
from pipeline.kernel.errors import ConfigError, log

Overrides = Iterable[str] | Mapping[str, Any]

_TEXT_KEYS = ("run_dir", "env.id", "replay.load", "replay.storage.path")  # run_dir=1e3 names a folder.
# These are never numbers or lists either, but they may be quoted, or `none`.
_OPTIONAL_TEXT_KEYS = re.compile(
    r"dataset|init_from|policy\.action_mask|replay\.members\.\d+\.(load|storage\.path)"
    r"|log\.wandb\.(project|entity|name|group|job_type|id|notes|dir)"
)
_FREE_FORM_KEYS = re.compile(r"^(custom|log\.wandb|cluster\.slurm)\b|kwargs\b")


def keys_and_values(overrides: Overrides) -> Iterable[tuple[str, object]]:
    """Return the dotted key and the value of each override, in order."""
    if isinstance(overrides, Mapping):
        pairs = list(overrides.items())
    else:
        pairs = list(map(_split, [overrides] if isinstance(overrides, str) else overrides))
    for key, _ in pairs:
        if key.count(".") >= MOST_LEVELS:
            raise too_deep(tuple(key.split(".")))
    check_nesting(dict(pairs))
    if not isinstance(overrides, Mapping):
        _warn_of_superseded(pairs)
    return pairs


def apply_overrides(config: dict[str, Any], overrides: Overrides) -> None:
    """Set these dotted keys in a config of nested dicts, in place. A number leads into a list of dicts."""
    pairs = list(keys_and_values(overrides))
    if _leaves_batched_wrappers(config.get("env"), dict(pairs)):
        config["env"]["type"] = "serial"
    for key, value in pairs:
        *parents, name = key.split(".")
        section: Any = config
        for depth, parent in enumerate(parents, 1):
            slot = _slot(section, parent, key)
            child = section[slot] if isinstance(section, list) else section.get(slot, {})
            if parents[0] == "replay" and parent in REPLAY_PARTS and isinstance(child, str | type):
                child = {"type": child}
            section[slot] = list(child) if isinstance(child, tuple) else child
            section = section[slot]
            if not (isinstance(section, dict) or _is_list_of_sections(section)):
                owner = ".".join(parents[:depth])
                raise ConfigError(
                    f"{key}: {owner} is {section!r}, which has no keys. "
                    f"Replace it whole, as in '{owner}={{{name}: ...}}'."
                )
        if key == "env.type" and _leaves_own_manager(section.get("type"), value):
            for option in section.keys() - EnvSettings.model_fields.keys():  # No override could remove them.
                del section[option]
        section[_slot(section, name, key)] = value
        # A schedule's length is given one way or the other, and the override has the last word.
        if name == "fraction" and parents[:1] in (["policy"], ["replay"]) and "kwargs" not in parents:
            section.pop("steps", None)


def _is_list_of_sections(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def _slot(section: object, name: str, key: str) -> Any:
    """Return a dict's key as it is, and a list's as a checked index."""
    if not isinstance(section, list):
        return name
    if name not in map(str, range(len(section))):
        raise ConfigError(
            f"{key}: a list's entries go by their numbers, from 0 to {len(section) - 1}, not by {name!r}."
        )
    return int(name)


def _leaves_own_manager(before: object, now: object) -> bool:
    return (isinstance(before, type) or ":" in str(before)) and str(now) in ENV_MANAGERS.short_names


def _leaves_batched_wrappers(env: object, given: Mapping[str, object]) -> bool:
    """Tell whether overrides drop the wrappers whose work a config's batched env does, as in the Pong configs."""
    is_another_env = "env.wrappers" in given and ("env.id" in given or not given["env.wrappers"])
    return is_another_env and isinstance(env, dict) and env.get("type") == "batched" and bool(env.get("wrappers"))


def _split(override: str) -> tuple[str, object]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise ConfigError(
            f"{override!r} is not an override. Write dotted.key=value with no spaces, as in policy.learn.lr=3e-4."
        )
    if key in _TEXT_KEYS:
        return key, None if key == "env.id" and text.lower() in ("none", "null") else text
    if len(text) - len(text.lstrip("[({")) > MOST_LEVELS:
        raise too_deep((key,))
    value, surprises = parse_value(text, is_free_form=bool(_FREE_FORM_KEYS.search(key)))
    if _OPTIONAL_TEXT_KEYS.fullmatch(key) and not isinstance(value, str | None):
        return key, text
    for surprise in surprises:
        _warn_once(f"{override}: {surprise}.")
    return key, value


def _warn_of_superseded(pairs: Sequence[tuple[str, object]]) -> None:
    given: dict[str, object] = {}
    for key, value in pairs:
        for earlier in [each for each in given if f"{each}.".startswith(f"{key}.")]:
            if (before := given.pop(earlier)) != value:
                _warn_once(f"{earlier}={before!r} has no effect, because {key}={value!r} comes after it.")
        given[key] = value


@cache  # A command reads its overrides several times.
def _warn_once(message: str) -> None:
    log.warning("%s", message)
