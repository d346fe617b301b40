"""Array trees: a NumPy array, or a dict of array trees. The form that data has outside a `Batch`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Tree = Any
Columns = dict[str, Tree]


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if type(tree) is not dict:
        return function(tree)
    mapped = {}
    for name, child in tree.items():
        mapped[name] = map_leaves(function, child) if type(child) is dict else function(child)
    return mapped


def map_nested(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Map a function over values as an env gives them, in dicts and tuples. `others` have at least the same parts."""
    if isinstance(value, dict):
        return {key: map_nested(function, child, *(each[key] for each in others)) for key, child in value.items()}
    if type(value) is tuple:
        return tuple(map_nested(function, *parts) for parts in zip(value, *others, strict=True))
    return function(value, *others)


def map_with_paths(function: Callable[[str, Any], Any], tree: Tree, path: str = "") -> Tree:
    """Map `function(path, leaf)` over each leaf, with the paths that `leaves` gives."""
    if type(tree) is not dict:
        return function(path, tree)
    return {name: map_with_paths(function, child, f"{path}.{name}" if path else name) for name, child in tree.items()}


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its dotted path."""
    if type(tree) is dict:
        for name, child in tree.items():
            yield from leaves(child, f"{path}.{name}" if path else name)
    else:
        yield path, tree


def row_count(tree: Tree) -> int:
    while type(tree) is dict and tree:
        tree = next(iter(tree.values()))
    return len(tree)


def take(tree: Tree, rows: np.ndarray) -> Tree:
    """Return a copy of these rows."""
    if type(tree) is dict:
        return {name: take(child, rows) if type(child) is dict else child.take(rows, 0) for name, child in tree.items()}
    return tree.take(rows, 0)


def joined(parts: Sequence[Tree]) -> Tree:
    """Concatenate the rows of trees that have the same leaves."""
    if type(parts[0]) is not dict:
        return np.concatenate(parts)
    return {name: joined([part[name] for part in parts]) for name in parts[0]}


def copy_of(columns: Columns, index: Any) -> Columns:
    """Return a copy of `leaf[index]`, for each leaf."""
    return {
        name: copy_of(child, index) if type(child) is dict else child[index].copy() for name, child in columns.items()
    }


def assign(tree: Tree, index: Any, values: Tree) -> None:
    """Set `leaf[index] = value`, for each leaf of `values`."""
    if type(tree) is not dict:
        tree[index] = values
        return
    for name, value in values.items():
        if type(value) is dict:
            assign(tree[name], index, value)
        else:
            tree[name][index] = value


def zeros_like_rows(tree: Tree, *leading: int) -> Tree:
    """Return zeros with the rows' shapes and dtypes, and these leading axes in place of the row axis."""
    return map_leaves(lambda leaf: np.zeros((*leading, *leaf.shape[1:]), leaf.dtype), tree)


def by_second_axis(leaf: np.ndarray) -> np.ndarray:
    """Copy [time, envs, ...] into rows: env 0's in time order, then env 1's, and so on."""
    steps, envs, *shape = leaf.shape
    if not shape or not leaf.size:
        return leaf.swapaxes(0, 1).copy().reshape(steps * envs, *shape)
    # As whole rows, since NumPy would start a loop for each short one.
    rows = leaf.reshape(steps, envs, -1).view(np.dtype((np.void, leaf[0, 0].nbytes)))
    return rows.swapaxes(0, 1).copy().view(leaf.dtype).reshape(steps * envs, *shape)


def equal(left: Tree, right: Tree) -> bool:
    ours, theirs = dict(leaves(left)), dict(leaves(right))
    return ours.keys() == theirs.keys() and all(np.array_equal(leaf, theirs[path]) for path, leaf in ours.items())


def layout(tree: Tree) -> Any:
    """List the names, shapes and dtypes, to compare with `==`."""
    return [
        (name, layout(child)) if type(child) is dict else (name, child.shape, child.dtype)
        for name, child in tree.items()
    ]


def describe_mismatch(stored: Tree, leading_axes: int, new: Tree, rows: int) -> str | None:
    """Say why `rows` new rows can't be written to the stored columns, or return None if they can."""
    have, got = dict(leaves(stored)), dict(leaves(new))
    for path, leaf in got.items():
        if leaf.shape[:1] != (rows,):
            return f"the column {path!r} has shape {leaf.shape}, but its first axis must have {rows} rows"
        if leaf.dtype.kind not in "biuf":
            return f"the column {path!r} holds {leaf.dtype}, not numbers"
        if path not in have:
            return f"the column {path!r} is new; the stored columns are {', '.join(have)}"
        if leaf.shape[1:] != have[path].shape[leading_axes:]:
            return f"the column {path!r} has rows of shape {leaf.shape[1:]}, not {have[path].shape[leading_axes:]}"
        if not np.can_cast(leaf.dtype, have[path].dtype, "same_kind"):
            return f"the column {path!r} is {leaf.dtype}, which does not fit the stored {have[path].dtype}"
    missing = [path for path in have if path not in got]
    return f"the column {missing[0]!r} is missing" if missing else None
