"""Wrappers that make unusual envs look like ordinary ones."""

import asyncio
import inspect
import threading
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from pipeline.data.trees import map_nested
from pipeline.kernel.errors import ConfigError

AnyEnv = gym.Env[Any, Any]
AnyVectorEnv = gym.vector.VectorEnv[Any, Any, Any]
StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

worker_thread = threading.local()  # With `env.backend=asyncio`, each env's thread has the event `loop` here.


def has_coroutines(env: object) -> bool:
    return any(inspect.iscoroutinefunction(getattr(env, name, None)) for name in ("step", "reset"))


def adapt_coroutines(env: AnyEnv) -> AnyEnv:
    if not has_coroutines(env):
        return env
    if not hasattr(worker_thread, "loop"):
        raise ConfigError(
            f"env.backend: {type(env).__name__} has coroutine methods. Set env.type=async and env.backend=asyncio."
        )
    return _CoroutineAdapter(env)


def await_if_coroutine(result: Any) -> Any:
    """In a thread of `env.backend=asyncio`, run a coroutine on the event loop. Anything else is returned as it is."""
    if inspect.iscoroutine(result) and hasattr(worker_thread, "loop"):
        return asyncio.run_coroutine_threadsafe(result, worker_thread.loop).result()
    return result


class _CoroutineAdapter(gym.Wrapper[Any, Any, Any, Any]):
    """Blocks while the env's coroutines run on the shared loop, so that any Gymnasium wrapper fits on top."""

    def reset(self, **kwargs: Any) -> Any:
        return await_if_coroutine(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return await_if_coroutine(self.env.step(action))

    def close(self) -> None:
        await_if_coroutine(self.env.close())  # type: ignore[func-returns-value]


class _OnDevice:
    """Gives a simulator written in torch its actions as tensors on its device, and turns its results into arrays."""

    env: Any

    def __init__(self, env: Any, device: str) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._device = device

    def reset(self, *, options: Any = None, **kwargs: Any) -> Any:
        return to_numpy(self.env.reset(options=options and to_torch(options, self._device), **kwargs))

    def step(self, action: Any) -> Any:
        return to_numpy(self.env.step(to_torch(action, self._device)))


class EnvOnDevice(_OnDevice, gym.Wrapper[Any, Any, Any, Any]):
    pass


class VectorEnvOnDevice(_OnDevice, gym.vector.VectorWrapper):
    pass


def to_torch(value: Any, device: str) -> Any:
    import torch  # Imported here, so that the workers of other envs do not load it.

    return map_nested(lambda leaf: torch.as_tensor(np.asarray(leaf), device=device), value)


def to_numpy(value: Any) -> Any:
    return map_nested(lambda leaf: leaf.numpy(force=True) if hasattr(leaf, "requires_grad") else leaf, value)
