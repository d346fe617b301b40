"""What `call`, `get_attr` and `set_attr` do to one env, where that env runs."""

from typing import Any

import gymnasium as gym

from pipeline.envs.wrappers import await_if_coroutine
from pipeline.kernel.errors import UsageError


def get_attribute(name: str, env: object) -> Any:
    return getattr(_owner(name, env), name)


def set_attribute(name: str, value: object, env: object) -> None:
    setattr(_owner(name, env), name, value)


def call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: object) -> Any:
    return await_if_coroutine(get_attribute(name, env)(*args, **kwargs))


def _owner(name: str, env: object) -> object:
    """Find the outermost layer that has the attribute. A plain `setattr` would leave it on a wrapper, unseen."""
    while not hasattr(env, name):
        if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            raise UsageError(f"Neither {type(env).__name__} nor its wrappers have an attribute {name!r}.")
        env = env.env
    return env
