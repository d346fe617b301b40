"""Builds envs and env managers from a config."""

import copy
import difflib
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from pipeline.envs.manager import EnvManager
from pipeline.envs.managers.asynchronous import AsyncEnvManager
from pipeline.envs.managers.parallel import ParallelEnvManager
from pipeline.envs.managers.serial import SerialEnvManager
from pipeline.envs.managers.vector import VectorEnvManager
from pipeline.envs.managers.vector_subenvs import VectorMember, die_with_parent_on_linux
from pipeline.envs.multi_agent import agents_spec, joint_view
from pipeline.envs.wrappers import (
    AnyEnv,
    EnvOnDevice,
    FallbackLimit,
    VectorEnvOnDevice,
    adapt_coroutines,
    has_coroutines,
)
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_module, import_object
from pipeline.system.seeding import derive_seed

T = TypeVar("T")

_COMMON = ("step_timeout", "start_timeout", "max_restarts", "info_keys")
_OF_WORKERS = ("envs_per_worker", "worker_affinity", "init_fn")
_MANAGERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "serial": (SerialEnvManager, ()),
    "parallel": (ParallelEnvManager, _OF_WORKERS),
    "async": (AsyncEnvManager, (*_OF_WORKERS, "backend", "exchange", "stack", "min_get", "max_get")),
    "vector": (VectorEnvManager, ()),
}


def make_env_manager(cfg: Any, evaluation: bool = False) -> EnvManager:
    """The training envs that `cfg.env` describes, or separate ones for evaluation."""
    from pipeline.config.loading import as_config  # Worker processes import this module, and need no pydantic.

    cfg = as_config(cfg)
    settings = cfg.env
    manager_class, options = _manager_and_options(settings)
    count = settings.num_envs
    if evaluation:
        options.pop("worker_affinity", None)  # These two are given for the number of training envs.
        options.pop("min_get", None)
        if not settings.per_env_kwargs:
            count = min(cfg.eval.num_envs or count, cfg.eval.episodes)
    recipe = _EnvRecipe(
        _spec_for(cfg, evaluation),
        dict(settings.kwargs),
        settings.max_episode_steps,
        cfg.eval.max_episode_steps if evaluation else None,
        settings.device,
        [_load_wrapper(entry) for entry in settings.wrappers],
    )
    if settings.per_env_kwargs and len(settings.per_env_kwargs) != count:
        raise ConfigError(
            f"env.per_env_kwargs: got {len(settings.per_env_kwargs)} entries for env.num_envs={count}. Give one each."
        )
    if settings.type == "vector":
        manager = manager_class(partial(recipe.make_vector, count, settings.per_env_kwargs), count, **options)
    else:
        manager = manager_class(
            [partial(recipe.make, own) for own in settings.per_env_kwargs or [{}] * count], **options
        )
    manager.seed(derive_seed(cfg.seed, "eval_envs" if evaluation else "envs"))
    return manager


def _manager_and_options(settings: Any) -> tuple[Callable[..., EnvManager], dict[str, Any]]:
    manager_class, own = _MANAGERS[settings.type]
    for key in _MANAGERS["async"][1]:
        if settings[key] is not None and key not in own:
            takers = " or ".join(name for name, (_, keys) in _MANAGERS.items() if key in keys)
            raise ConfigError(
                f"env.{key}: env.type={settings.type} would ignore it. Remove it, or set env.type={takers}."
            )
    options = {key: settings[key] for key in (*_COMMON, *own) if settings[key] is not None}
    if "init_fn" in options:
        options["init_fn"] = import_object(options["init_fn"], "env.init_fn")
    return manager_class, options


@dataclass
class _EnvRecipe:
    """All that building an env takes, since a worker process has neither the config nor the registry."""

    spec: EnvSpec
    kwargs: dict[str, Any]
    max_episode_steps: int | None
    fallback_limit: int | None
    device: str | None
    wrappers: list[partial[Any]]

    def make(self, own_kwargs: dict[str, Any]) -> AnyEnv:
        kwargs = copy.deepcopy(self.kwargs | own_kwargs)
        in_kwargs = kwargs.pop("max_episode_steps", None)
        if in_kwargs is not None and not (isinstance(in_kwargs, int | float) and in_kwargs % 1 == 0 and in_kwargs):
            raise ConfigError(f"env.kwargs.max_episode_steps: got {in_kwargs!r}, but expected a whole number of steps.")
        limit = self.max_episode_steps or in_kwargs or self.spec.max_episode_steps
        # The manager keeps the order of calls and checks every step, so Gymnasium's wrappers for that are left out.
        bare = replace(self.spec, max_episode_steps=None, order_enforce=False, disable_env_checker=True)
        with self._explaining(kwargs):
            env = gym.make(bare, **kwargs)
        if has_coroutines(env.unwrapped):
            env = adapt_coroutines(env.unwrapped)
        if self.device is not None:
            env = EnvOnDevice(env, self.device)
        if limit is not None and limit > 0:
            env = gym.wrappers.TimeLimit(env, int(limit))
        elif self.fallback_limit is not None:
            env = FallbackLimit(env, self.fallback_limit)
        return _wrapped(env, self.wrappers, for_vectors=False)

    def make_member(self, own_kwargs: dict[str, Any], parent: int) -> AnyEnv:
        if os.getpid() != parent:
            die_with_parent_on_linux()
        return VectorMember(self.make(own_kwargs))

    def make_vector(self, count: int, per_env_kwargs: list[dict[str, Any]]) -> Any:
        """The env's own vector implementation, unless it has none or the config addresses single envs."""
        single = [wrapper for wrapper in self.wrappers if not _is_for_vectors(wrapper)]
        kwargs = copy.deepcopy(self.kwargs)
        mode, vector_kwargs = kwargs.pop("vectorization_mode", None), kwargs.pop("vector_kwargs", {})
        mode = mode or (
            "vector_entry_point" if self.spec.vector_entry_point and not single and not per_env_kwargs else "sync"
        )
        if mode in ("sync", "async"):
            recipe = replace(self, kwargs=kwargs, wrappers=single)
            factories = [partial(recipe.make_member, own, os.getpid()) for own in per_env_kwargs or [{}] * count]
            env: Any = (gym.vector.SyncVectorEnv if mode == "sync" else gym.vector.AsyncVectorEnv)(
                factories, **vector_kwargs
            )
        elif single or per_env_kwargs:
            raise ConfigError(
                "env.kwargs.vectorization_mode: a native vector env has no single envs to wrap or vary. Use sync."
            )
        else:
            if self.max_episode_steps is not None:
                kwargs["max_episode_steps"] = self.max_episode_steps
            with self._explaining(kwargs):
                env = gym.make_vec(self.spec, count, mode, **kwargs, **vector_kwargs)
            if self.device is not None:
                env = VectorEnvOnDevice(env, self.device)
        return _wrapped(env, [wrapper for wrapper in self.wrappers if _is_for_vectors(wrapper)], for_vectors=True)

    @contextmanager
    def _explaining(self, kwargs: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            for extra in ("box2d", "mujoco"):
                if f"gymnasium.envs.{extra}" in str(self.spec.entry_point) and extra in str(error).lower():
                    raise ConfigError(
                        f"env.id: {self.spec.id} needs an extra: pip install 'rlpipe[{extra}]'"
                    ) from error
            raise ConfigError(f"env.id: {self.spec.id} needs a package that is missing: {error}") from error
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise ConfigError(f"env.kwargs: {self.spec.id} can't be built with {kwargs}: {error}") from error


def _wrapped(env: T, wrappers: list[partial[Any]], *, for_vectors: bool) -> T:
    for wrapper in wrappers:
        name = getattr(wrapper.func, "__name__", wrapper.func)
        if _is_for_vectors(wrapper) != for_vectors:
            raise ConfigError(
                f"env.wrappers: {name} wraps vector envs. Set env.type=vector, or use its single-env twin."
            )
        try:
            env = wrapper(env)
        except TypeError as error:
            raise ConfigError(f"env.wrappers: {name} can't be built with {wrapper.keywords}: {error}") from error
    return env


def _is_for_vectors(wrapper: partial[Any]) -> bool:
    return isinstance(wrapper.func, type) and issubclass(wrapper.func, gym.vector.VectorWrapper)


def _load_wrapper(entry: Any) -> partial[Any]:
    return partial(import_object(entry["name"], "env.wrappers"), **entry["kwargs"])


def _spec_for(cfg: Any, evaluation: bool) -> EnvSpec:
    from pipeline.config.schema.common import Family
    from pipeline.config.validated import family_of

    is_battle = bool(cfg.get("self_play"))
    if not is_battle and family_of(cfg) is not Family.MULTI_AGENT:
        return _find_spec(cfg.env.id)
    view = partial(joint_view, mask_key=cfg.policy.action_mask, is_battle=is_battle, evaluation=evaluation)
    return agents_spec(cfg.env.id, view)


def _find_spec(env_id: str) -> EnvSpec:
    module, colon, name = env_id.rpartition(":")
    if colon:
        import_module(module, "env.id")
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
