"""Checks the observations and rewards that envs return. Every check raises `BadData`.

The first half is for a single env, and the second for the batches of a vector env.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space, children, is_composite, is_supported
from pipeline.data.trees import Tree
from pipeline.envs.faults import BadData

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
LOWEST_FLOAT32 = -LARGEST_FLOAT32
_NUMBERS = (float, int, np.number)
_SHORT_VECTOR_LENGTH = 48  # Up to here, summing in Python is quicker than np.isfinite.


class BadRow(BadData):
    """Bad data in one env's row of a vector env's batch."""

    def __init__(self, env_id: int, problem: str) -> None:
        super().__init__(problem)
        self.env_id = env_id


def with_step_numbers(error: BadData, episode_step: int, step: int) -> str:
    return f"{error}, at step {step} of this env (step {episode_step} of its episode)"


def short_vector_length(space: Space) -> int:
    """Return the length of the space's members if they are short vectors of floats, and 0 otherwise."""
    if not is_supported(space) or space.shape is None or len(space.shape) != 1:
        return 0
    return space.shape[0] if np.dtype(space.dtype).kind == "f" and space.shape[0] <= _SHORT_VECTOR_LENGTH else 0


def make_obs_copier(space: Space, field: str = "obs") -> Callable[[Any], Tree]:
    """Return a function that checks an observation and copies it into an array tree.

    It copies because envs may reuse what they return. A space without a fixed shape is not checked.
    """
    if not is_supported(space):
        return lambda obs: obs
    if is_composite(space):
        parts = [(key, str(key), make_obs_copier(child, f"{field}.{key}")) for key, child in children(space)]

        def copy_tree(obs: Any) -> Tree:
            try:
                return {name: copier(obs[key]) for key, name, copier in parts}
            except (LookupError, TypeError):
                found = f"the keys {list(obs)}" if isinstance(obs, dict) else f"a {type(obs).__name__}"
                raise BadData(f"{field} does not have the parts {[key for key, _, _ in parts]}; got {found}") from None

        return copy_tree

    shape, dtype = space.shape, np.dtype(space.dtype)
    is_float = dtype.kind == "f"
    is_short_vector = short_vector_length(space) > 0

    def copy_array(obs: Any) -> np.ndarray:
        try:
            array = np.array(obs, dtype) if is_float else _cast_exactly(field, np.asarray(obs), dtype)
        except (TypeError, ValueError) as error:
            raise BadData(f"{field} is not an array of {dtype} ({error})") from None
        if array.shape != shape:
            raise _wrong_shape(field, array.shape, shape)
        if is_float and not (is_short_vector and math.isfinite(sum(array.tolist()))) and not np.isfinite(array).all():
            raise BadData(_describe_nonfinite(field, array))
        return array

    return copy_array


def reward_as_float(reward: object) -> float:
    try:
        return float(reward if isinstance(reward, _NUMBERS) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise BadData(f"reward is {reward!r}, not one number") from None


def check_before_batching(space: Space, obs: Any) -> None:
    """Check one env's observation for what a vector env would hide by broadcasting or casting it."""
    if (shape := space.shape) is not None and (dtype := space.dtype) is not None:
        if np.shape(obs) != shape:
            raise _wrong_shape("obs", np.shape(obs), shape)
        if dtype.kind != "f":
            _cast_exactly("obs", np.asarray(obs), dtype)


def copy_obs_batch(space: Space, batch: Any, env_num: int, field: str = "obs") -> Tree:
    """Copy a vector env's observations into an array tree, checking shapes and dtypes. `space` is one env's."""
    if (shape := space.shape) is None or (dtype := space.dtype) is None:
        return {
            str(key): copy_obs_batch(child, batch[key], env_num, f"{field}.{key}") for key, child in children(space)
        }
    array = np.array(batch, dtype if dtype.kind == "f" else None, order="C")
    if array.shape != (env_num, *shape):
        raise _wrong_shape(field, array.shape, (env_num, *shape))
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    for env_id in np.argwhere(cast != array)[:1, 0].tolist():
        try:
            _cast_exactly(field, array[env_id], dtype)
        except BadData as error:
            raise BadRow(env_id, str(error)) from None
    return cast


def check_finite_batch(obs: Tree) -> None:
    for field, leaf in trees.leaves(obs, "obs"):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            env_id = int(np.argwhere(~np.isfinite(leaf))[0, 0])
            raise BadRow(env_id, _describe_nonfinite(field, leaf[env_id]))


def checked_reward_batch(batch: object, env_num: int) -> np.ndarray:
    """Return a vector env's rewards as float64. Each must fit a float32."""
    reward = np.asarray(batch, np.float64)
    if reward.shape != (env_num,):
        raise BadData(f"reward has shape {reward.shape}, not {(env_num,)}")
    if not (fits := np.abs(reward) <= LARGEST_FLOAT32).all():
        env_id = int(fits.argmin())
        raise BadRow(env_id, f"reward is {reward[env_id]}")
    return reward


def _cast_exactly(field: str, given: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast to an integer or bool dtype, and refuse values that this would change."""
    if given.dtype.kind == "f" and not np.isfinite(given).all():
        raise BadData(_describe_nonfinite(field, given))
    array = given.astype(dtype)
    if given.dtype != dtype and not np.array_equal(array, given):
        raise BadData(f"{field} has values that its space's {dtype} can't hold")
    return array


def _wrong_shape(field: str, shape: tuple[int, ...], declared: tuple[int, ...] | None) -> BadData:
    return BadData(f"{field} has shape {shape}, but its space declares {declared}")


def _describe_nonfinite(field: str, array: np.ndarray) -> str:
    position = np.argwhere(~np.isfinite(array))[0].tolist()
    return f"{field}{position or ''} is {'NaN' if np.isnan(array[tuple(position)]) else 'infinite'}"
