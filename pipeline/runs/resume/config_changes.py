"""Compares a run's stored config with the one that resumes it, and refuses what the stored state can't follow."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pipeline.config.algorithms import algorithm_class, fixed_keys_of
from pipeline.kernel.errors import ConfigError
from pipeline.runs.json_files import as_stored

# These shape the stored state, or were used up in making it. A buffer and an algorithm know their own.
_FIXED = (
    "seed",
    "recipe",
    "env.id",
    "env.num_envs",
    "env.info_keys",
    "policy.type",
    "policy.model",
    "policy.connectors",
    "policy.learn.optimizer",
    "policy.learn.optimizer_kwargs",
    "policy.learn.weight_decay",
    "init_from",
    "replay.size",
)
# The numbers in the names of a lambda and of a config file, which count those before them; and an object's address.
_OF_ONE_PROCESS = re.compile(r'("__main__:[^"]*)#\d+|("__config__\.\w+)\.\d+(?=:)| at 0x[0-9a-fA-F]+')


def changed_keys(stored: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[str]:
    """List the dotted keys whose values differ. Raises `ConfigError` if one of them can't change in a resume."""
    before, now = (dict(flattened(as_stored(each))) for each in (stored, cfg))
    changed = [key for key in before if not is_same_value(now.get(key), before[key]) and key != "run_dir"]
    changed += [key for key in now if key not in before and ("kwargs." in key or key.startswith("middleware."))]
    if fixed := [key for key in changed if _is_fixed(key, _fixed_keys(stored))]:
        raise ConfigError(
            "\n".join(f"{key}: the run was made with {before.get(key)!r}, not {now.get(key)!r}." for key in fixed)
            + "\nIts stored state does not fit another value. Leave it as it was, or start a new run."
        )
    return changed


def _is_fixed(key: str, fixed_keys: list[str]) -> bool:
    if key.startswith("middleware."):  # The list is part of the recipe, but its settings may change.
        return ".kwargs." not in key
    return any(f"{key}.".startswith(f"{each}.") for each in fixed_keys)


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if prefix + name == "middleware" and isinstance(value, list):
            value = {str(number): edit for number, edit in enumerate(value)}
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def is_same_value(left: object, right: object) -> bool:
    """Compare two config values as they are stored, apart from what differs between any two processes."""
    texts = {_OF_ONE_PROCESS.sub(r"\1\2", json.dumps(as_stored(each))) for each in (left, right)}
    return len(texts) == 1 or left == right


def _fixed_keys(stored: Mapping[str, Any]) -> list[str]:
    with suppress(ConfigError, KeyError):  # A script with a policy of its own may store any config, or none.
        return [*_FIXED, *fixed_keys_of(algorithm_class(stored["policy"]["type"]))]
    return list(_FIXED)
