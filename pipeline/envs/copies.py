"""Builds envs for evaluation from the functions that a script has built its training envs with."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym

from pipeline.envs.wrappers import await_if_coroutine
from pipeline.kernel.errors import UsageError

T = TypeVar("T")


def separate_env(factory: Callable[[], T]) -> T:
    """Build an env, or copy it if the factory hands out the same one each time, as `lambda: env` does."""
    env: Any = factory()
    other: Any = factory()
    if getattr(env, "unwrapped", env) is getattr(other, "unwrapped", other):
        return copy_of(other)  # type: ignore[no-any-return]
    await_if_coroutine(getattr(env, "close", lambda: None)())
    return other  # type: ignore[no-any-return]


def copy_of(env: Any) -> Any:
    try:
        if type(env) is gym.vector.AsyncVectorEnv:
            return gym.vector.AsyncVectorEnv(env.env_fns, env.shared_memory, autoreset_mode=env.autoreset_mode)
        if isinstance(getattr(env, "unwrapped", env), gym.vector.AsyncVectorEnv):
            raise TypeError("it has worker processes")
        return copy.deepcopy(env)
    except Exception as error:
        raise UsageError(
            f"Evaluation needs envs of its own, but {env} can't be copied ({error}). "
            "Give the env manager a function that builds a new env each time."
        ) from error
