"""Turns the observations and masks that a user gives a trained policy into rows of arrays."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import trees
from pipeline.data.masks import check_allows_some, choice_sizes, flat_mask
from pipeline.data.spaces import Space, allocate, children, from_tree, is_composite, split_rows, write_row
from pipeline.kernel.errors import UsageError


class Rows(NamedTuple):
    """Observations with a row axis, and whether the caller gave a batch or a single one."""

    obs: trees.Tree
    is_batch: bool

    @property
    def size(self) -> int:
        return trees.row_count(self.obs)

    def as_given(self, space: Space, tree: trees.Tree) -> Any:
        """Return rows of this space as a vector env takes them if a batch was given, and else as a single env does."""
        return from_tree(space, tree) if self.is_batch else split_rows(space, tree)[0]


def observation_rows(space: Space, obs: Any) -> Rows:
    """Copy one observation, a list of them, or a batch as a vector env returns it. The shapes tell which it is."""
    leading = _leading_axes(space, obs)
    if leading == ():
        write_row(space, tree := allocate(space, 1), 0, obs)
        return Rows(tree, is_batch=False)
    if isinstance(obs, list) and obs and all(_leading_axes(space, each) == () for each in obs):
        tree = allocate(space, len(obs))
        for row, each in enumerate(obs):
            write_row(space, tree, row, each)
        return Rows(tree, is_batch=True)
    if leading is not None and len(leading) == 1 and leading[0]:
        write_row(space, tree := allocate(space, leading[0]), slice(None), obs)
        return Rows(tree, is_batch=True)
    got = f"an array of shape {tuple(obs.shape)}" if hasattr(obs, "shape") else reprlib.repr(obs)
    is_pair = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], Mapping)
    advice = " env.reset() returns a pair: write obs, info = env.reset()." if is_pair else ""
    raise UsageError(f"Expected one observation from {space}, or a batch of them, but got {got}.{advice}")


def mask_rows(space: Space, mask: object, rows: Rows) -> np.ndarray:
    """Return [rows, flags] from the mask of one observation, or from a batch or a list of masks."""
    if not choice_sizes(space):
        raise UsageError(f"A mask has one flag for each Discrete action, but {space} has none. Leave it out.")
    if not rows.is_batch:
        flags = flat_mask(space, mask)[None]
    elif isinstance(mask, Mapping | tuple):
        flags = flat_mask(space, mask, rows.size)
    elif isinstance(mask, list) and len(mask) == rows.size and not any(map(np.isscalar, mask)):
        flags = np.array([flat_mask(space, each) for each in mask])
    elif len(shape := np.shape(np.asarray(mask, object))) > 1 and shape[0] == rows.size:
        flags = flat_mask(space, mask, rows.size)
    else:
        raise UsageError(f"A batch of {rows.size} observations takes a mask for each, but got the shape {shape}.")
    return check_allows_some(flags, choice_sizes(space))


def _leading_axes(space: Space, obs: Any) -> tuple[int, ...] | None:
    """Return the axes that every part of `obs` has before its space's own, or None if it does not fit the space."""
    try:
        if is_composite(space):
            found = {_leading_axes(child, obs[key]) for key, child in children(space)}
            return found.pop() if len(found) == 1 else None
        shape, own = tuple(np.shape(obs)), space.shape or ()
    except (LookupError, TypeError, ValueError):
        return None
    leading = shape[: max(len(shape) - len(own), 0)]
    return leading if leading + own == shape else None
