"""Finds the env that `env.id` names, in Gymnasium or in PettingZoo."""

import difflib
import importlib.util
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from pipeline.envs.multi_agent import HOW_TO_NAME_AN_ENV
from pipeline.envs.wrappers import AnyEnv
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import check_may_call, import_module


def find_gymnasium_spec(env_id: str) -> EnvSpec:
    module, colon, name = env_id.rpartition(":")
    if colon:
        import_module(module, "env.id", env_id)
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        if importlib.util.find_spec("ale_py") is None:
            raise ConfigError(f"env.id: {name} needs an extra: pip install 'rlpipe[atari]'")
        import_module("ale_py", "env.id")
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    spec = gym.registry.get(name) or max(versions, key=lambda each: each.version or 0, default=None)
    if spec is None:
        by_lowercase = {known.lower(): known for known in gym.registry}
        near = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0)[0]
        raise ConfigError(
            f"env.id: Gymnasium has no env {name!r}. Did you mean {module + colon + by_lowercase[near]!r}? "
            'For an env of your own, write "my_module:MyEnv-v0", where my_module registers it. '
            "A PettingZoo env takes policy.type=ippo or mappo, or self_play={}."
        )
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)  # A worker has another __main__.
        return replace(spec, entry_point=creator)
    return spec


def find_pettingzoo_spec(env_id: str, wrap: Callable[[Any], AnyEnv]) -> EnvSpec:
    """Return a Gymnasium spec that builds the PettingZoo env and passes it to `wrap`."""
    return EnvSpec(re.sub(r"\W", "_", env_id), entry_point=partial(_make_wrapped, _pettingzoo_creator(env_id), wrap))


def _make_wrapped(creator: Callable[..., object], wrap: Callable[[Any], AnyEnv], /, **kwargs: object) -> AnyEnv:
    return wrap(creator(**kwargs))


def _pettingzoo_creator(env_id: str) -> Callable[..., object]:
    if importlib.util.find_spec("pettingzoo") is None:
        raise ConfigError("env.id: several agents need an extra: pip install 'rlpipe[multiagent]'")
    import pettingzoo

    package, colon, name = env_id.rpartition(":")
    module = import_module(package, "env.id", env_id) if colon else None
    for kind in ("parallel", "aec"):
        if name in (registry := getattr(pettingzoo, f"{kind}_registry", {})):
            return partial(pettingzoo.make, kind, registry[name])
    found: Any = getattr(module, name, None)
    if found is None and all(map(str.isidentifier, name.split("."))):
        found = import_module(f"{package}.{name}" if colon else name, "env.id", env_id)
    if isinstance(found, ModuleType):  # As PettingZoo's own are. It may be one that the package has only imported.
        import_module(found.__name__, "env.id", env_id)
    else:
        check_may_call(found, "env.id", env_id)
    if not callable(found := getattr(found, "parallel_env", getattr(found, "env", found))):
        raise ConfigError(f"env.id: got {env_id!r}, but this config is for several agents. {HOW_TO_NAME_AN_ENV}")
    factory: Callable[..., object] = found
    return factory
