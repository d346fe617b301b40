"""Reaches all layers of a vector env: its own wrappers, and those of the single envs inside it."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from pipeline.envs.managers.vector_subenvs import SubEnv
from pipeline.envs.statistics import WrapperStatistics, load_statistics
from pipeline.envs.wrappers import AnyVectorEnv

T = TypeVar("T")


class ReachableSubEnv(SubEnv):
    """A single env to which a function can be applied in an `AsyncVectorEnv`'s worker, which calls only by name."""

    subenv_index = 0

    def apply_own(self, functions: Sequence[Callable[[object], T]]) -> T:
        return functions[self.subenv_index % len(functions)](self.env)


def read_layers(env: AnyVectorEnv, read: Callable[[object], list[T]]) -> list[list[T]]:
    """Return what `read` lists for each single env and the vector env around it. One row serves if they add nothing."""
    inner, outer = _in_single_envs(env, [read]), read(env)
    return [[*each, *outer] for each in inner] if any(inner) else [outer]


def load_into(env: AnyVectorEnv, per_env: Sequence[list[WrapperStatistics]], frozen: bool) -> list[WrapperStatistics]:
    left = _in_single_envs(env, [partial(load_statistics, each, frozen) for each in per_env])
    return load_statistics((left or per_env)[0], frozen, env)


def _in_single_envs(env: AnyVectorEnv, functions: Sequence[Callable[[object], T]]) -> list[T]:
    """Apply one function to all single envs, or one to each. A native vector env has none."""
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        envs = [each.env if isinstance(each, SubEnv) else each for each in inner.envs]
        return [functions[index % len(functions)](each) for index, each in enumerate(envs)]
    if not isinstance(inner, AsyncVectorEnv):
        return []
    if all(inner.call("has_wrapper_attr", "apply_own")):
        inner.set_attr("subenv_index", list(range(inner.num_envs)))
        return list(inner.call("apply_own", functions))
    for name in ("update_running_mean", "action_masks"):
        if any(inner.call("has_wrapper_attr", name)):
            warnings.warn(
                f"The envs in this AsyncVectorEnv have `{name}`, but rlpipe can't reach into its workers, so it uses "
                "neither their statistics nor their masks. Give the same factories to ParallelEnvManager instead.",
                stacklevel=1,
            )
    return []
