"""Puts the result of an env's `action_masks()`, the method that sb3-contrib asks for, into its `info`."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.data.masks import choice_sizes
from pipeline.data.spaces import Space
from pipeline.envs.layers import AddedLayer, InsertedLayer, layers_of
from pipeline.envs.wrappers import StepResult, await_if_coroutine

_KEY = "action_mask"


def with_masks_in_info(env: Any) -> Any:
    """Wrap a single or a vector env if one of its layers has `action_masks()`, and else return it as it is."""
    layers = [each for each in layers_of(env) if not isinstance(each, InsertedLayer)]
    owners = [each for each in layers if callable(getattr(each, "action_masks", None))]
    if not owners or any(isinstance(each, _Masks | _VectorMasks) for each in layers):
        return env
    if not (sizes := choice_sizes(_action_space(env))):
        return env
    owner = owners[-1]
    # A wrapper that turns continuous actions into discrete ones may leave the masks to the env.
    if choice_sizes(_action_space(owner)) not in (sizes, []):
        warnings.warn(
            f"{type(owner).__name__}.action_masks() is not used, because a wrapper has changed the actions to "
            f"{_action_space(env)}. Give that wrapper an action_masks() of its own.",
            stacklevel=1,
        )
        return env
    return (_VectorMasks if isinstance(env, gym.vector.VectorEnv) else _Masks)(env, owner.action_masks)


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
        return {_KEY: tuple(mask) if isinstance(mask, list) else mask, **info}


class _VectorMasks(AddedLayer, gym.vector.VectorWrapper):
    def __init__(self, env: Any, find_masks: Callable[[], object]) -> None:
        super().__init__(env)
        self._find_masks = find_masks

    def reset(self, **kwargs: Any) -> Any:
        return self._with_masks(*self.env.reset(**kwargs))

    def step(self, actions: Any) -> Any:
        return self._with_masks(*self.env.step(actions))

    def _with_masks(self, *result: Any) -> tuple[Any, ...]:
        masks = np.array(self._find_masks(), bool).reshape(self.num_envs, -1)
        return *result[:-1], {_KEY: masks, **result[-1]}
