"""Puts the result of an env's `action_masks()`, the method that sb3-contrib asks for, into its `info`."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.data.masks import choice_sizes, flat_mask
from pipeline.data.spaces import Space
from pipeline.envs.layers import AddedLayer, InsertedLayer, layers_of
from pipeline.envs.wrappers import StepResult, await_if_coroutine
from pipeline.kernel.errors import UsageError

_KEY = "action_mask"


def with_masks_in_info(env: Any) -> Any:
    """Wrap a single or a vector env if one of its layers has `action_masks`, and else return it as it is."""
    owners = _owners(env)
    if not owners or any(isinstance(each, _Masks | _VectorMasks | _MasksOff) for each in layers_of(env)):
        return env
    if not (sizes := choice_sizes(_action_space(env))):
        return env
    owner = owners[-1]
    # A wrapper that turns continuous actions into discrete ones may leave the masks to the env.
    if choice_sizes(_action_space(owner)) not in (sizes, []):
        problem = f"a wrapper has changed the actions to {_action_space(env)}"
        _warn_unused(owner, f"{problem}. Give that wrapper an action_masks() of its own.")
        return env
    find_mask = _AttributeReader(owner, env) if _is_attribute(owner) else owner.action_masks
    if _needs_arguments(find_mask):
        _warn_unused(owner, "it needs arguments. Give them defaults, or set policy.action_mask=None.")
        return env
    return (_VectorMasks if isinstance(env, gym.vector.VectorEnv) else _Masks)(env, find_mask)


def without_masks(env: Any) -> Any:
    """Mark a single or a vector env, so that no manager asks for its `action_masks`."""
    if not _owners(env):
        return env
    return _VectorMasksOff(env) if isinstance(env, gym.vector.VectorEnv) else _SingleMasksOff(env)


def _owners(env: object) -> list[Any]:
    layers = [each for each in layers_of(env) if not isinstance(each, InsertedLayer)]
    return [each for each in layers if _is_attribute(each) or callable(getattr(each, "action_masks", None))]


def _is_attribute(layer: object) -> bool:
    """Tell without reading it, since a property may have no value before the first reset."""
    found = inspect.getattr_static(layer, "action_masks", False)
    return found is None or isinstance(found, property | np.ndarray | list | tuple)


def _needs_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # A compiled function may have no signature.
        pass
    return False


def _warn_unused(owner: object, reason: str) -> None:
    warnings.warn(f"{type(owner).__name__}.action_masks() is not used, because {reason}", stacklevel=1)


class _AttributeReader:
    """Reads a property or an array. Its first value shows whether it is a mask, and not a table of them, say."""

    def __init__(self, owner: Any, env: Any) -> None:
        self._owner, self._space = owner, _action_space(env)
        self._rows = env.num_envs if isinstance(env, gym.vector.VectorEnv) else None
        self._is_mask: bool | None = None

    def __call__(self) -> object:
        if self._is_mask is False or (mask := self._owner.action_masks) is None:
            return None
        mask = mask() if callable(mask) else mask
        if self._is_mask is None:
            try:
                flat_mask(self._space, mask, self._rows)
                self._is_mask = True
            except (UsageError, TypeError, ValueError):
                self._is_mask = False
                _warn_unused(self._owner, f"its value is no mask for {self._space}.")
        return mask if self._is_mask else None


def _action_space(env: Any) -> Space:
    space: Space = env.single_action_space if isinstance(env, gym.vector.VectorEnv) else env.action_space
    return space


class _Masks(AddedLayer, gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, find_mask: Callable[[], object]) -> None:
        super().__init__(env if isinstance(env, gym.Env) else gym.Env())  # A manager also takes look-alikes.
        self.env, self._find_mask = env, find_mask

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # A game that is over need not have a mask. After a time limit, the target still needs one.
        return obs, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        mask = copy.deepcopy(await_if_coroutine(self._find_mask()))
        return info if mask is None else {_KEY: tuple(mask) if isinstance(mask, list) else mask, **info}


class _VectorMasks(AddedLayer, gym.vector.VectorWrapper):
    def __init__(self, env: Any, find_masks: Callable[[], object]) -> None:
        super().__init__(env)
        self._find_masks = find_masks

    def reset(self, **kwargs: Any) -> Any:
        return self._with_masks(*self.env.reset(**kwargs))

    def step(self, actions: Any) -> Any:
        return self._with_masks(*self.env.step(actions))

    def _with_masks(self, *result: Any) -> tuple[Any, ...]:
        if (found := self._find_masks()) is None:
            return result
        return *result[:-1], {_KEY: np.array(found, bool).reshape(self.num_envs, -1), **result[-1]}


class _MasksOff(AddedLayer):
    pass


class _SingleMasksOff(_MasksOff, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _VectorMasksOff(_MasksOff, gym.vector.VectorWrapper):
    pass
