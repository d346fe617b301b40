"""Converts between members of a Gymnasium space and rows of an array tree.

A Dict space becomes a dict of arrays, and a Tuple space a dict with the keys "0", "1", ...
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.trees import Tree, layout
from pipeline.kernel.errors import UsageError

Space = spaces.Space[Any]
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_composite(space: Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def children(space: Any) -> Iterator[tuple[Any, Space]]:
    """The keys or positions of a Dict or Tuple space, with their subspaces."""
    return iter(space.spaces.items()) if isinstance(space, spaces.Dict) else enumerate(space.spaces)


def leaf_spaces(space: Space) -> list[Space]:
    return [leaf for _, child in children(space) for leaf in leaf_spaces(child)] if is_composite(space) else [space]


def leaves_by_path(space: Space, path: str = "") -> Iterator[tuple[str, Space]]:
    """Yield each space that is neither a Dict nor a Tuple, with the dotted path that its column has."""
    if is_composite(space):
        for key, child in children(space):
            yield from leaves_by_path(child, f"{path}.{key}" if path else str(key))
    else:
        yield path, space


def discrete_range(space: Space) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the lowest and the highest value of a discrete space's elements, and None for any other space."""
    if isinstance(space, spaces.MultiBinary):
        return np.array(0, space.dtype), np.array(1, space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.asarray(space.start), np.asarray(space.start + (size - 1))
    return None


def is_supported(space: Space) -> bool:
    if is_composite(space):
        return all(is_supported(child) for _, child in children(space))
    return isinstance(space, _ARRAY_SPACES)


def check_supported(space: Space, name: str = "the space") -> None:
    """Refuse a space whose members do not fit arrays, and name the parts that are the cause."""
    if is_supported(space):
        return
    unfit = {path: type(leaf).__name__ for path, leaf in leaves_by_path(space) if not is_supported(leaf)}
    parts = " and ".join(f"{path!r} ({kind})" for path, kind in unfit.items())
    cause = f"In {name}, {parts}" if is_composite(space) else f"{name[0].upper()}{name[1:]} {space}"
    fix = (
        "Wrap the env so that it uses Box, Discrete, MultiDiscrete or MultiBinary spaces, or Dicts and Tuples of them."
    )
    if name == "the space" and is_composite(space) and (kept := [k for k, v in children(space) if is_supported(v)]):
        wrapper = {"name": "gymnasium.wrappers:FilterObservation", "kwargs": {"filter_keys": kept}}
        fix += f' Or, to observe only the rest, add a wrapper: "env.wrappers={[wrapper]}"'
    raise UsageError(f"{cause} {'has' if len(unfit) == 1 else 'have'} no fixed shape. {fix}")


def same_layout(space: Space, other: Space) -> bool:
    """Whether members of both fit the same columns. Their bounds may differ."""
    if not (is_supported(space) and is_supported(other)):
        return False
    return bool(layout({"": allocate(space, 0)}) == layout({"": allocate(other, 0)}))


def allocate(space: Any, rows: int) -> Tree:
    if (shape := space.shape) is not None:
        return np.zeros((rows, *shape), space.dtype)
    return {str(key): allocate(child, rows) for key, child in children(space)}


def example_rows(space: Any, rows: int) -> Tree:
    """Rows that lie in the space, made without drawing on its random generator."""
    if space.shape is None:
        return {str(key): example_rows(child, rows) for key, child in children(space)}
    zeros = allocate(space, rows)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high)
    return (zeros + getattr(space, "start", 0)).astype(space.dtype)


def write_row(space: Space, tree: Tree, row: int | slice, member: Any) -> None:
    """Copy one member of the space into a row, or a batch of members into a slice of rows."""
    if type(tree) is not dict:
        tree[row] = member
        return
    for key, child in children(space):
        write_row(child, tree[str(key)], row, member[key])


def conform(space: Any, actions: Tree, rows: int) -> Tree:
    """`actions` in the space's dtypes. Refuses a wrong shape, which NumPy would silently broadcast."""
    shape = space.shape
    if shape is None:
        return {str(key): conform(child, actions[str(key)], rows) for key, child in children(space)}
    array = actions if type(actions) is np.ndarray else np.asarray(actions)
    if array.shape != (rows, *shape):
        raise UsageError(
            f"{rows} envs with the action space {space} need actions of shape {(rows, *shape)}, but got {array.shape}."
        )
    if array.dtype is space.dtype:
        return array
    cast = array.astype(space.dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise UsageError(f"The action space {space} takes whole numbers, but got {array}.")
    return cast


def split_rows(space: Any, tree: Tree) -> list[Any]:
    """One member of the space per row, sharing no memory with the tree."""
    if type(tree) is not dict:  # By index, because iterating over an array ends with a costly IndexError.
        if isinstance(space, spaces.Discrete):
            return [tree[row] for row in range(len(tree))]
        return [tree[row, ...].copy() for row in range(len(tree))]
    keys = [key for key, _ in children(space)]
    rows = zip(*(split_rows(child, tree[str(key)]) for key, child in children(space)), strict=True)
    return [dict(zip(keys, row, strict=True)) for row in rows] if isinstance(space, spaces.Dict) else list(rows)


def from_tree(space: Any, tree: Tree) -> Any:
    """The rows as a vector env takes them: with a Dict space's own keys, and a tuple for a Tuple space."""
    if type(tree) is not dict:
        return tree
    parts = {key: from_tree(child, tree[str(key)]) for key, child in children(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def to_plain(space: Any) -> dict[str, Any]:
    """A description in dicts, lists and arrays, for checkpoints."""
    if is_composite(space):
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"type": kind, "spaces": [[key, to_plain(child)] for key, child in children(space)]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high, "dtype": space.dtype.name}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": space.dtype.name}
    return {"type": "MultiBinary", "n": space.n}


def from_plain(plain: dict[str, Any]) -> Space:
    arguments = dict(plain)
    kind = arguments.pop("type")
    if kind == "Dict":
        return spaces.Dict([(key, from_plain(child)) for key, child in plain["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple(from_plain(child) for _, child in plain["spaces"])
    if kind == "Discrete" and arguments["dtype"] == "int64":
        del arguments["dtype"]  # Gymnasium 1.0 has no such argument.
    space: Space = {each.__name__: each for each in _ARRAY_SPACES}[kind](**arguments)
    return space
