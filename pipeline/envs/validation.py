"""Checks the observations and rewards that envs return. Every check raises `BadData`.

An observation must have its space's parts and shapes, be finite, keep its values in the space's dtype, and lie in a
discrete space's range. The bounds of a Box only get a warning, in `box_bounds`. The first half of this file is for a
single env, and the second for the batches of a vector env.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data import trees
from pipeline.data.spaces import Space, children, discrete_range, is_composite, is_supported, leaves_by_path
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
    """Return the length of the space's members if they are short vectors of float32 or wider, and 0 otherwise."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 1 or space.dtype not in (np.float32, np.float64):
        return 0
    return space.shape[0] if space.shape[0] <= _SHORT_VECTOR_LENGTH else 0


def make_obs_copier(space: Space, field: str = "obs") -> Callable[[Any], Tree]:
    """Return a function that checks an observation and copies it into an array tree.

    It copies because envs may reuse what they return. A space without a fixed shape is not checked.
    """
    if not is_supported(space):
        return lambda obs: obs
    if is_composite(space):
        return _tree_copier(space, field)
    return _float_copier(space, field) if np.dtype(space.dtype).kind == "f" else _integer_copier(space, field)


def _tree_copier(space: Space, field: str) -> Callable[[Any], Tree]:
    parts = [(key, str(key), make_obs_copier(child, f"{field}.{key}")) for key, child in children(space)]
    is_tuple = isinstance(space, spaces.Tuple)

    def copy_tree(obs: Any) -> Tree:
        try:
            if is_tuple and len(obs) != len(parts):
                raise _wrong_parts(field, space, obs)
            return {name: copier(obs[key]) for key, name, copier in parts}
        except (LookupError, TypeError):
            raise _wrong_parts(field, space, obs) from None

    return copy_tree


def _float_copier(space: Space, field: str) -> Callable[[Any], np.ndarray]:
    shape, dtype, is_short_vector = space.shape, np.dtype(space.dtype), short_vector_length(space) > 0

    def copy_floats(obs: Any) -> np.ndarray:
        try:
            array = np.array(obs, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise _not_numbers(field, dtype, error) from None
        if array.shape != shape:
            raise _wrong_shape(field, array.shape, shape)
        if not (is_short_vector and math.isfinite(sum(array.tolist()))) and not np.isfinite(array).all():
            raise _unfit_value(field, np.asarray(obs), ~np.isfinite(array), dtype)
        return array

    return copy_floats


def _integer_copier(space: Space, field: str) -> Callable[[Any], np.ndarray]:
    shape, dtype, limits = space.shape, np.dtype(space.dtype), discrete_range(space)
    members = range(int(space.start), int(space.start) + int(space.n)) if isinstance(space, spaces.Discrete) else ()

    def copy_integers(obs: Any) -> np.ndarray:
        if isinstance(obs, int | np.integer) and int(obs) in members:
            return np.array(obs, dtype)
        array = _cast_exactly(field, obs, dtype)
        if array.shape != shape:
            raise _wrong_shape(field, array.shape, shape)
        if limits is not None and (outside := (array < limits[0]) | (array > limits[1])).any():
            raise _out_of_range(field, space, array, outside)
        return array

    return copy_integers


def reward_as_float(reward: object) -> float:
    try:
        return float(reward if isinstance(reward, _NUMBERS) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise BadData(f"reward is {reward!r}, not one number") from None


def flag_as_bool(field: str, flag: object) -> bool:
    """Check `terminated` or `truncated`. Any one number serves, but for NaN, which Python takes as true."""
    if type(flag) is bool or type(flag) is np.bool_:
        return bool(flag)
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(flag, str) and np.size(given := np.asarray(flag)) == 1 and given == given:
            return bool(flag)
    raise BadData(f"{field} is {flag!r}, not one bool")


def check_before_batching(space: Space, obs: Any, field: str = "obs") -> Any:
    """Check one env's observation for what a vector env would hide by broadcasting or casting it.

    Returns it with its integers in their space's dtype, since a vector env refuses some casts that lose nothing.
    """
    if (shape := space.shape) is not None and (dtype := space.dtype) is not None:
        if np.shape(obs) != shape:
            raise _wrong_shape(field, np.shape(obs), shape)
        return obs if dtype.kind == "f" or getattr(obs, "dtype", None) is dtype else _cast_exactly(field, obs, dtype)
    if not is_composite(space):
        return obs
    try:
        _check_length(field, space, obs)
        parts = {key: check_before_batching(child, obs[key], f"{field}.{key}") for key, child in children(space)}
    except (LookupError, TypeError):
        raise _wrong_parts(field, space, obs) from None
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def copy_obs_batch(space: Space, batch: Any, env_num: int, field: str = "obs") -> Tree:
    """Copy a vector env's observations into an array tree, checking shapes and dtypes. `space` is one env's."""
    if (shape := space.shape) is None or (dtype := space.dtype) is None:
        try:
            _check_length(field, space, batch)
            return {
                str(key): copy_obs_batch(child, batch[key], env_num, f"{field}.{key}") for key, child in children(space)
            }
        except (LookupError, TypeError):
            raise _wrong_parts(field, space, batch) from None
    array = np.array(batch, dtype if dtype.kind == "f" else None, order="C")
    if array.shape != (env_num, *shape):
        raise _wrong_shape(field, array.shape, (env_num, *shape))
    if array.dtype == dtype:
        return array
    try:
        return _cast_exactly(field, array, dtype)
    except BadData:
        for env_id, row in enumerate(array):
            checked_row(partial(_cast_exactly, field, dtype=dtype), env_id, row)
        raise


def checked_row(check: Callable[[Any], Tree], env_id: int, row: object) -> Tree:
    """Apply a check for a single env to one row of a batch, so that its error says which."""
    try:
        return check(row)
    except BadData as error:
        raise BadRow(env_id, str(error)) from None


def make_batch_check(space: Space) -> Callable[[Tree], None]:
    """Return a function that checks the values in a result of `copy_obs_batch`. `space` is one env's."""
    parts = [(discrete_range(leaf), make_obs_copier(leaf, field)) for field, leaf in leaves_by_path(space, "obs")]

    def check_batch(obs: Tree) -> None:
        for (_, leaf), (limits, check) in zip(trees.leaves(obs), parts):  # noqa: B905
            if limits is None:
                is_fit = leaf.dtype.kind != "f" or np.isfinite(leaf).all()
            else:
                is_fit = ((leaf >= limits[0]) & (leaf <= limits[1])).all()
            for env_id, row in () if is_fit else enumerate(leaf):
                checked_row(check, env_id, row)

    return check_batch


def checked_reward_batch(batch: object, env_num: int) -> np.ndarray:
    """Return a vector env's rewards as float64. Each must fit a float32."""
    reward = np.asarray(batch, np.float64)
    if reward.shape != (env_num,):
        raise BadData(f"reward has shape {reward.shape}, not {(env_num,)}")
    if not (fits := np.abs(reward) <= LARGEST_FLOAT32).all():
        env_id = int(fits.argmin())
        raise BadRow(env_id, f"reward is {reward[env_id]}")
    return reward


def checked_flag_batch(field: str, batch: object, env_num: int) -> np.ndarray:
    """Return a copy of a vector env's `terminated` or `truncated`, as bools."""
    flags = np.array(batch)
    if flags.shape != (env_num,):
        raise BadData(f"{field} has shape {flags.shape}, not {(env_num,)}")
    if flags.dtype.kind == "f" and (is_nan := np.isnan(flags)).any():
        raise BadRow(int(is_nan.argmax()), f"{field} is nan, not one bool")
    return flags.astype(bool, copy=False)


def first_flagged(field: str, array: np.ndarray, flags: np.ndarray) -> tuple[str, tuple[int, ...], object]:
    """Return the name, the index and the value of the first element whose flag is set."""
    index = np.argwhere(flags)[0].tolist()
    return f"{field}{index or ''}", tuple(index), np.asarray(array).item(*index)


def _cast_exactly(field: str, obs: object, dtype: np.dtype) -> np.ndarray:
    """Copy into an integer or bool dtype, and refuse values that this would change."""
    try:
        if (given := np.asarray(obs)).dtype == dtype:
            return given.copy()
        with np.errstate(invalid="ignore"):
            array = given.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise _not_numbers(field, dtype, error) from None
    if (is_changed := np.asarray(array != given)).any():
        raise _unfit_value(field, given, is_changed, dtype)
    return array


def _check_length(field: str, space: Space, obs: Any) -> None:
    if isinstance(space, spaces.Tuple) and len(obs) != len(space):
        raise _wrong_parts(field, space, obs)


def _wrong_parts(field: str, space: Space, obs: object) -> BadData:
    found = f"the keys {list(obs)}" if isinstance(obs, dict) else f"a {type(obs).__name__}"
    found += f" of {len(obs)}" if isinstance(obs, tuple | list) else ""
    return BadData(f"{field} does not have the parts {[key for key, _ in children(space)]}; got {found}")


def _wrong_shape(field: str, shape: tuple[int, ...], declared: tuple[int, ...] | None) -> BadData:
    return BadData(f"{field} has shape {shape}, but its space declares {declared}")


def _not_numbers(field: str, dtype: np.dtype, error: Exception) -> BadData:
    return BadData(f"{field} is not an array of {dtype} ({error})")


def _unfit_value(field: str, given: np.ndarray, is_unfit: np.ndarray, dtype: np.dtype) -> BadData:
    name, _, value = first_flagged(field, given, is_unfit)
    if isinstance(value, float) and not math.isfinite(value):
        return BadData(f"{name} is {'NaN' if math.isnan(value) else 'infinite'}")
    return BadData(f"{name} is {value!r}, which its space's {dtype} can't hold")


def _out_of_range(field: str, space: Space, array: np.ndarray, is_outside: np.ndarray) -> BadData:
    name, index, value = first_flagged(field, array, is_outside)
    low, high = (np.broadcast_to(limit, array.shape)[index] for limit in discrete_range(space) or ())
    shown = space if array.size <= _SHORT_VECTOR_LENGTH else type(space).__name__
    return BadData(f"{name} is {value}, but its space {shown} allows only {low} to {high}")
