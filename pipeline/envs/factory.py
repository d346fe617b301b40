"""Builds envs and env managers from a config."""

import copy
import difflib
import warnings
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym

from pipeline.envs.manager import EnvManager
from pipeline.envs.serial import SerialEnvManager
from pipeline.errors import ConfigError
from pipeline.imports import import_module
from pipeline.seeding import derive_seed


def make_env_manager(cfg: Any, evaluation: bool = False) -> EnvManager:
    """The training envs that `cfg.env` describes, or separate ones for evaluation."""
    factory = partial(make_env, cfg.env.id, dict(cfg.env.kwargs))
    _check_registered(cfg.env.id)
    if evaluation:
        factory = partial(factory, fallback_limit=cfg.eval.max_episode_steps)
    manager = SerialEnvManager(
        [factory] * (min(cfg.eval.num_envs, cfg.eval.episodes) if evaluation else cfg.env.num_envs)
    )
    manager.seed(derive_seed(cfg.seed, "eval_envs" if evaluation else "envs"))
    return manager


def make_env(env_id: str, kwargs: dict[str, Any], fallback_limit: int | None = None) -> gym.Env[Any, Any]:
    try:
        env = gym.make(env_id, **copy.deepcopy(kwargs))
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(f"env.id: {env_id} needs a package that is missing: {error}") from error
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise ConfigError(f"env.kwargs: {env_id} can't be built with {kwargs}: {error}") from error
    if fallback_limit is not None and (env.spec is None or env.spec.max_episode_steps is None):
        return _FallbackLimit(env, fallback_limit)
    return env


def _check_registered(env_id: str) -> None:
    module, colon, name = env_id.rpartition(":")
    if colon:
        import_module(module, "env.id")
    if name in gym.registry or any(known.rpartition("-v")[0] == name for known in gym.registry):
        return
    by_lowercase = {known.lower(): known for known in gym.registry}
    near = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0)[0]
    raise ConfigError(
        f"env.id: Gymnasium has no env {name!r}. Did you mean {module + colon + by_lowercase[near]!r}? "
        'For an env of your own, write "my_module:MyEnv-v0", where my_module registers it.'
    )


class _FallbackLimit(gym.Wrapper[Any, Any, Any, Any]):
    """A greedy policy can walk in circles forever in an env that has no time limit."""

    def __init__(self, env: gym.Env[Any, Any], limit: int) -> None:
        super().__init__(env)
        self._limit = limit
        self._steps = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps >= self._limit and not (terminated or truncated):
            warnings.warn(
                f"An evaluation episode was cut at {self._limit} steps, as the env has no time limit. "
                "Set eval.max_episode_steps to change that.",
                stacklevel=1,
            )
            truncated = True
        return obs, reward, terminated, truncated, info
