"""What a run's `env.id` stood for in Gymnasium's registry, where any file may have put another env under that id."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import gymnasium as gym

from pipeline.config.loading import run_for_its_effects
from pipeline.envs.lookup import find_gymnasium_spec
from pipeline.kernel.errors import ConfigError, log


class Registration(TypedDict):
    id: str
    entry_point: str
    kwargs: dict[str, object]
    max_episode_steps: int | None
    wrappers: list[str]
    is_whole: bool  # Any process can build the env from the entry point, the kwargs and the limit.


def registration_of(cfg: Mapping[str, Any] | None) -> Registration | None:
    """Describe what `env.id` is registered as in this process. A class, a factory or an unknown id has nothing."""
    env_id = (cfg or {}).get("env", {}).get("id")
    try:
        spec = find_gymnasium_spec(env_id) if isinstance(env_id, str) else None
    except ConfigError:
        return None
    if spec is None or spec.id not in gym.registry or not str(env_id).endswith((spec.id, spec.name)):
        return None
    entry_point = _name_of(spec.entry_point or spec.vector_entry_point)
    # A path differs between machines, without the env being another.
    given = {key: each for key, each in spec.kwargs.items() if not (isinstance(each, str) and os.path.isabs(each))}
    kwargs = {key: _plain(each) for key, each in given.items()}
    is_exact = all(_is_json(each) for each in given.values()) and len(given) == len(spec.kwargs)
    is_importable = not entry_point.startswith("__main__") and "<" not in entry_point and spec.entry_point is not None
    return Registration(
        id=str(env_id),
        entry_point=entry_point,
        kwargs=kwargs,
        max_episode_steps=spec.max_episode_steps,
        wrappers=[each.name for each in spec.additional_wrappers],
        is_whole=is_exact and is_importable and not spec.additional_wrappers,
    )


def difference(then: Registration, now: Registration | None) -> str | None:
    """Say how the id's registration has changed, if it has."""
    env_id = then["id"]
    if now is None:
        return f"env.id: {env_id!r} stood for {_shown(then['entry_point'])} in training, and is not registered now"
    old, new = _values(then), _values(now)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    details = ", ".join(f"{key} was {old.get(key)} and is {new.get(key)}" for key in changed)
    return f"env.id: {env_id!r} is not registered as it was in training: {details}" if changed else None


def is_same_class(then: Registration, now: Registration | None) -> bool:
    """Tell whether two registrations build a class of one name, which may have moved to another module."""
    return now is not None and then["entry_point"].rpartition(":")[2] == now["entry_point"].rpartition(":")[2]


def require_same_env(then: Registration, cfg: Mapping[str, Any]) -> str | None:
    """Refuse an id that now stands for another env, unless the config settles what differs. Return any difference."""
    if (change := difference(then, now := registration_of(cfg))) is None:
        return None
    if now is None or not is_same_class(then, now):
        raise ConfigError(f"{change}. Register it as it was, or start a new run.")
    old, new, given = _values(then), _values(now), cfg["env"]
    settled = {"entry_point", "wrappers", *(f"kwargs.{key}" for key in given["kwargs"])}
    settled |= {"max_episode_steps"} if given["max_episode_steps"] or "kwargs.max_episode_steps" in settled else set()
    if keys := [f"env.{key}=..." for key in old | new if old.get(key) != new.get(key) and key not in settled]:
        raise ConfigError(f"{change}. Register it as it was, or say which value is to hold: {' '.join(keys)}")
    return change


def rerun_config_file(file: str | None, cfg: Mapping[str, Any], then: Registration | None) -> None:
    """Run a config file again for what it registers. If that fails, go on only with the env that was trained on."""
    if file is None or (problem := run_for_its_effects(Path(file))) is None:
        return
    if then is not None and (change := difference(then, registration_of(cfg))):
        raise ConfigError(f"{change}. That takes the run's config file, but {problem}")
    log.warning("The stored config is used without what its file would do, because %s", problem)


def _values(registration: Registration) -> dict[str, str]:
    values = {
        "max_episode_steps": registration["max_episode_steps"],
        "wrappers": registration["wrappers"],
        **{f"kwargs.{key}": each for key, each in registration["kwargs"].items()},
    }
    return {"entry_point": _shown(registration["entry_point"])} | {
        key: json.dumps(each, sort_keys=True) for key, each in values.items()
    }


def _shown(entry_point: str) -> str:
    return entry_point.replace("<run_path>:", "the config file's ").replace("__main__:", "the script's ")


def _name_of(creator: object) -> str:
    if isinstance(creator, partial):
        return f"{_name_of(creator.func)}<partial>"
    kind = creator if hasattr(creator, "__qualname__") else type(creator)
    return creator if isinstance(creator, str) else f"{kind.__module__}:{getattr(kind, '__qualname__', '')}"


def _plain(value: object) -> object:
    """Return a value as JSON has it, with the name of its type in place of what JSON lacks."""
    try:
        return json.loads(json.dumps(value, default=lambda each: f"<{type(each).__name__}>"))
    except (TypeError, ValueError):
        return f"<{type(value).__name__}>"


def _is_json(value: object) -> bool:
    return repr(_plain(value)) == repr(value)
