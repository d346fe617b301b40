"""Builds the env manager that a config describes.

Worker processes import this module and need no pydantic, so it imports `pipeline.config` only inside functions.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

from pipeline.envs.builder import EnvBuilder
from pipeline.envs.lookup import find_gymnasium_spec, find_pettingzoo_spec
from pipeline.envs.manager import EnvManager
from pipeline.envs.managers.asynchronous import AsyncEnvManager
from pipeline.envs.managers.parallel import ParallelEnvManager
from pipeline.envs.managers.serial import SerialEnvManager
from pipeline.envs.managers.vector import VectorEnvManager
from pipeline.envs.multi_agent import wrap_pettingzoo
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_object
from pipeline.system.seeding import derive_seed

if TYPE_CHECKING:
    from pipeline.config.schema.common import EnvSettings
    from pipeline.config.validated import Config


class _ManagerType(NamedTuple):
    build: Callable[..., EnvManager]
    own_keys: tuple[str, ...] = ()  # The keys of `env` that it takes beside the common ones.


_COMMON_KEYS = ("step_timeout", "start_timeout", "max_restarts", "info_keys")
_WORKER_KEYS = ("envs_per_worker", "worker_affinity", "init_fn")
_ASYNC_KEYS = ("backend", "exchange", "stack", "min_get", "max_get")
_MANAGER_TYPES = {
    "serial": _ManagerType(SerialEnvManager),
    "parallel": _ManagerType(ParallelEnvManager, _WORKER_KEYS),
    "async": _ManagerType(AsyncEnvManager, _WORKER_KEYS + _ASYNC_KEYS),
    "vector": _ManagerType(VectorEnvManager),
}


def make_env_manager(cfg: "Config | Mapping[str, Any]", evaluation: bool = False) -> EnvManager:
    """Build the training envs that `cfg.env` describes, or separate ones for evaluation."""
    from pipeline.config.loading import as_config

    cfg = as_config(cfg)
    settings = cfg.env
    build_manager, options = _MANAGER_TYPES[settings.type].build, _manager_options(settings)
    count = settings.num_envs
    if evaluation:
        options.pop("worker_affinity", None)  # These two are given for the number of training envs.
        options.pop("min_get", None)
        if not settings.per_env_kwargs:
            count = min(cfg.eval.num_envs or count, cfg.eval.episodes)
    builder = EnvBuilder(
        spec=_find_spec(cfg, evaluation),
        kwargs=dict(settings.kwargs),
        max_episode_steps=settings.max_episode_steps,
        fallback_limit=cfg.eval.max_episode_steps if evaluation else None,
        device=settings.device,
        wrappers=[partial(import_object(each["name"], "env.wrappers"), **each["kwargs"]) for each in settings.wrappers],
    )
    if settings.per_env_kwargs and len(settings.per_env_kwargs) != count:
        raise ConfigError(
            f"env.per_env_kwargs: got {len(settings.per_env_kwargs)} entries for env.num_envs={count}. Give one each."
        )
    if settings.type == "vector":
        manager = build_manager(partial(builder.make_vector, count, settings.per_env_kwargs), count, **options)
    else:
        factories = [partial(builder.make, own) for own in settings.per_env_kwargs or [{}] * count]
        manager = build_manager(factories, **options)
    manager.settings = copy.deepcopy(dict(settings))
    manager.seed(derive_seed(cfg.seed, "eval_envs" if evaluation else "envs"))
    return manager


def _manager_options(settings: "EnvSettings") -> dict[str, Any]:
    """Return the manager's keyword arguments, and refuse keys that only other managers take."""
    own_keys = _MANAGER_TYPES[settings.type].own_keys
    for key in _WORKER_KEYS + _ASYNC_KEYS:
        if settings[key] is not None and key not in own_keys:
            takers = " or ".join(name for name, other in _MANAGER_TYPES.items() if key in other.own_keys)
            raise ConfigError(
                f"env.{key}: env.type={settings.type} would ignore it. Remove it, or set env.type={takers}."
            )
    options = {key: settings[key] for key in _COMMON_KEYS + own_keys if settings[key] is not None}
    if "init_fn" in options:
        options["init_fn"] = import_object(options["init_fn"], "env.init_fn")
    return options


def _find_spec(cfg: "Config", evaluation: bool) -> EnvSpec:
    from pipeline.config.validated import is_multi_agent

    is_self_play = bool(cfg.get("self_play"))
    if not is_self_play and not is_multi_agent(cfg):
        return find_gymnasium_spec(cfg.env.id)
    wrap = partial(wrap_pettingzoo, mask_key=cfg.policy.action_mask, is_self_play=is_self_play, evaluation=evaluation)
    return find_pettingzoo_spec(cfg.env.id, wrap)
