"""Fits a dataset's columns to an env's spaces, or without an env, derives the spaces from the columns."""

from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data import trees
from pipeline.data.masks import DISCRETE_SPACES, choice_sizes, flat_mask
from pipeline.data.spaces import Space, allocate, children, is_composite, is_supported, leaf_spaces
from pipeline.data.trees import Columns, Tree
from pipeline.datasets.columns import listed
from pipeline.datasets.npz import FILE_NAMES
from pipeline.datasets.steps import Warn
from pipeline.kernel.errors import UsageError


def fit_to_spaces(columns: Columns, observation_space: Space | None, action_space: Space | None, warn: Warn) -> None:
    """Check the columns against the spaces that are given, and give them those shapes and dtypes, in place."""
    for name, space in (("obs", observation_space), ("next_obs", observation_space), ("action", action_space)):
        if space is not None:
            columns[name] = _fitted(_arranged(columns[name], space), space, FILE_NAMES[name], warn)
    if action_space is not None:
        _fit_masks(columns, action_space)


def observation_space_of(column: Tree) -> Space:
    """Return an unbounded Box for each part, or for images, a Box of bytes."""
    if type(column) is dict:
        return _composite({name: observation_space_of(part) for name, part in column.items()})
    if column.dtype == np.uint8 and column.ndim > 2:
        return spaces.Box(0, 255, column.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, column.shape[1:] or (1,), np.float32)


def action_space_of(column: Tree, mask: Tree | None = None, *, continuous: bool = False) -> Space:
    """Return choices for integers, and for floats a Box that spans the data.

    Tables often turn choices into floats, so a single column of 0.0, 1.0 and so on is a choice, unless `continuous`.
    """
    if type(column) is dict:
        return _composite({name: action_space_of(part, continuous=continuous) for name, part in column.items()})
    is_choice = not continuous and column.size == len(column) and ((column >= 0) & (column % 1 == 0)).all()
    if column.dtype.kind == "f" and not is_choice:
        rows = column.reshape(len(column), *column.shape[1:] or (1,)).astype(np.float32)
        low, high = rows.min(axis=0), rows.max(axis=0)
        margin = (low == high) * np.maximum(np.abs(low), 1) * np.float32(1e-3)  # Scaling divides by the width.
        return spaces.Box(low - margin, high + margin)
    start = np.minimum(column.min(axis=0).astype(np.int64), 0)
    sizes = np.maximum(column.max(axis=0).astype(np.int64) + 1 - start, 2)
    if sizes.size > 1:
        return spaces.MultiBinary(sizes.shape) if column.dtype == bool else spaces.MultiDiscrete(sizes, start=start)
    return spaces.Discrete(mask[0].size if isinstance(mask, np.ndarray) else sizes.item(), start=start.item())


def without_text(space: Space) -> Space | None:
    """Return a space without its parts that have no fixed shape, or None if that leaves nothing."""
    if is_supported(space):
        return space
    parts = {str(key): without_text(child) for key, child in children(space)} if is_composite(space) else {}
    kept = {key: part for key, part in parts.items() if part is not None}
    return _composite(kept) if kept else None


def _composite(parts: dict[str, Space]) -> Space:
    numbers = [str(number) for number in range(len(parts))]
    return spaces.Tuple(parts[key] for key in numbers) if parts.keys() == set(numbers) else spaces.Dict(parts)


def _arranged(column: Tree, space: Space) -> Tree:
    """Split a vector into a Tuple's numbers, or join parts into a vector, as a table does not tell them apart."""
    if type(column) is not dict:
        is_flat_tuple = isinstance(space, spaces.Tuple) and all(part.shape in ((), (1,)) for part in space)
        if is_flat_tuple and column.shape[1:] == (len(leaf_spaces(space)),):
            return {str(number): part for number, part in enumerate(column.T)}
    elif not is_composite(space):
        parts = [leaf for _, leaf in trees.leaves(column)]
        if len(parts) == 1:
            return parts[0]
    return column


def _fitted(column: Tree, space: Space, name: str, warn: Warn) -> Tree:
    layout, given = allocate(space, 0), dict(trees.leaves(column, name))
    parts: dict[str, Any] = dict(zip(dict(trees.leaves(layout, name)), leaf_spaces(space), strict=True))
    if missing := [path for path in parts if path not in given]:
        raise UsageError(f"the column {missing[0]!r} is missing, which {space} has. It has {list(given)}.")
    if (unused := [path for path in given if path not in parts]) and name != "next_observations":
        warn(f"the env's space lacks these parts, so they are not used: {listed(unused)}.")

    def fit(path: str, like: np.ndarray) -> np.ndarray:
        leaf, part = given[path], parts[path]
        if [size for size in leaf.shape[1:] if size > 1] != [size for size in part.shape if size > 1]:
            raise UsageError(f"the column {path!r} has rows of shape {leaf.shape[1:]}, but the env's space is {part}.")
        leaf = leaf.reshape(len(leaf), *part.shape)
        if isinstance(part, DISCRETE_SPACES):
            codes = (leaf - getattr(part, "start", 0)).reshape(len(leaf), -1)
            if (stray := (codes < 0) | (codes >= choice_sizes(part)) | (codes % 1 != 0)).any():
                raise UsageError(f"row {np.argwhere(stray)[0, 0]:,} of the column {path!r} is not in {part}.")
        if name == "actions" and not isinstance(part, DISCRETE_SPACES):
            given_leaf, leaf = leaf, leaf.clip(part.low, part.high)
            if (excess := np.abs(given_leaf - leaf).max()) > 1e-3:
                warn(f"{path!r} lie up to {excess:g} outside of {part}, and are clipped.")
        fitted = np.asarray(leaf.astype(like.dtype, copy=False))
        if like.dtype.kind != "f" and (changed := fitted != leaf).any():
            raise UsageError(f"row {np.argwhere(changed)[0, 0]:,} of the column {path!r} does not fit {like.dtype}.")
        return fitted

    return trees.map_with_paths(fit, layout, name)


def _fit_masks(columns: Columns, space: Any) -> None:
    for name in columns.keys() & {"action_mask", "next_action_mask"}:
        try:
            columns[name] = flat_mask(space, columns[name], len(columns["reward"]))
        except UsageError:
            flags = sum(choice_sizes(space))
            raise UsageError(f"the column {FILE_NAMES[name]!r} must have {flags} flags a row, for {space}.") from None
    if "action_mask" in columns and isinstance(space, spaces.Discrete):
        mask = columns["action_mask"]
        if (illegal := mask.any(axis=1) & ~mask[np.arange(len(mask)), columns["action"] - space.start]).any():
            raise UsageError(f"row {illegal.argmax():,} of 'actions' is one that 'action_masks' rules out.")
