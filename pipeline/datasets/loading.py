"""Finds a dataset, checks its columns, and gives them the names and forms of collected ones."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from pipeline.data import trees
from pipeline.data.batch import Batch, to_arrays
from pipeline.data.masks import DISCRETE_SPACES, choice_sizes, flat_mask
from pipeline.data.spaces import Space, allocate, leaf_spaces
from pipeline.data.trees import Columns, Tree
from pipeline.datasets import minari
from pipeline.datasets.npz import FILE_NAMES, read_npz
from pipeline.kernel.errors import ConfigError, UsageError, log
from pipeline.system.imports import import_object

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_MINARI = "minari:"


def is_dataset(source: str | os.PathLike[str]) -> bool:
    """Whether `source` names a dataset, and not the folder of a saved replay buffer."""
    path = Path(source).expanduser()
    is_named_so = re.search(r"\.npz$|:", str(path)) or (re.search(r"-v\d+$", str(path)) and not path.exists())
    return not (path / "manifest.json").exists() and bool(is_named_so or _is_minari(path))


def load_dataset(source: object, observation_space: Space | None = None, action_space: Space | None = None) -> Batch:
    """Load a dataset as rows like those of a collector, and check them against the spaces, if those are given.

    `source` is a .npz file; a Minari dataset, its folder, or its id; a dict or `Batch` of columns, under D4RL's names
    or ours; or a "module:function" that returns any of these.
    """
    try:
        columns = _as_collected(_read(source))
        for name, space in (("obs", observation_space), ("next_obs", observation_space), ("action", action_space)):
            if space is not None:
                columns[name] = _fitted(columns[name], space, FILE_NAMES[name])
        if action_space is not None:
            _fit_masks(columns, action_space)
    except UsageError as error:
        label = f"The dataset {source}" if isinstance(source, str | os.PathLike) else "The dataset"
        raise ConfigError(f"{label} can't be used: {error}") from error.__cause__
    return Batch(columns)


def _is_minari(folder: Path) -> bool:
    return (folder / "data" / "metadata.json").is_file()


def _read(source: object) -> Columns:
    if isinstance(source, Batch | Mapping):
        given: Columns = dict(source) if isinstance(source, Mapping) else to_arrays(source)
        return {FILE_NAMES.get(name, name): _as_tree(name, column) for name, column in given.items()}
    if hasattr(source, "iterate_episodes"):
        return minari.read_minari(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"it is a {type(source).__name__}. Pass a path, a Minari dataset, or a dict of columns.")
    text, path = os.fspath(source), Path(source).expanduser()
    if path.suffix == ".npz":
        return read_npz(path)
    if ":" in text and not text.startswith(_MINARI):
        return _read(import_object(text, "dataset")())
    if path.suffix and not _is_minari(path):
        raise UsageError('it is not a .npz file, a Minari id or folder, or a "module:function".')
    return minari.read_minari(minari.open_minari(text.removeprefix(_MINARI)))


def _as_tree(name: str, column: Any) -> Tree:
    is_parts = isinstance(column, tuple) and any(isinstance(part, Mapping | tuple | np.ndarray) for part in column)
    if is_parts or isinstance(column, Mapping):
        parts = enumerate(column) if is_parts else column.items()
        return {str(key): _as_tree(f"{name}.{key}", part) for key, part in parts}
    try:
        return to_arrays(column)
    except ValueError:
        raise UsageError(f"the column {name!r} is ragged. Give its rows one shape.") from None


def _as_collected(given: Columns) -> Columns:
    if missing := [name for name in _REQUIRED if name not in given]:
        raise UsageError(f"the column {missing[0]!r} is missing. It needs {', '.join(_REQUIRED)}.")
    given = {name: given[name] for name in FILE_NAMES.values() if name in given}
    _check_rows(given)
    columns = {name: trees.map_leaves(_narrowed, given[key]) for name, key in FILE_NAMES.items() if key in given}
    terminated = _one_a_row(given, "terminals").astype(bool)
    truncated = _one_a_row(given, "timeouts").astype(bool) if "timeouts" in given else np.zeros_like(terminated)
    following = np.minimum(np.arange(len(terminated)) + 1, len(terminated) - 1)
    if "next_obs" in columns:  # A jump shows an end that no flag does.
        after = dict(trees.leaves(trees.take(columns["obs"], following)))
        for path, leaf in trees.leaves(columns["next_obs"]):
            if path not in after or leaf.shape != after[path].shape:
                raise UsageError("the column 'next_observations' differs in its parts or shapes from 'observations'.")
            truncated |= (leaf != after[path]).reshape(len(leaf), -1).any(axis=1)
    truncated[-1] = True
    truncated &= ~terminated
    columns |= {"reward": _one_a_row(given, "rewards").astype(np.float32), "terminated": terminated}
    columns["env_data_id"] = np.cumsum(terminated | truncated) - (terminated | truncated)
    kept = np.ones_like(terminated)
    if "next_obs" not in columns:  # Where a cut episode's last step led is not known, so that step is left out.
        columns["next_obs"], kept = trees.take(columns["obs"], following), ~truncated
        truncated = truncated[following] & ~terminated
    if "action_mask" in columns and "next_action_mask" not in columns:
        columns["next_action_mask"] = trees.take(columns["action_mask"], following)
    columns |= {"truncated": truncated, "done": terminated | truncated}
    if not kept.any():
        raise UsageError("it has no step whose next observation is known. Add the column 'next_observations'.")
    return columns if kept.all() else dict(trees.take(columns, np.flatnonzero(kept)))


def _check_rows(columns: Columns) -> None:
    lengths = {path: len(leaf) if leaf.ndim else 0 for path, leaf in trees.leaves(columns)}
    usual = max(lengths.values(), key=list(lengths.values()).count)
    for path, leaf in trees.leaves(columns):
        if leaf.dtype.kind not in "biuf":
            raise UsageError(f"the column {path!r} is ragged, or holds other things than numbers.")
        if lengths[path] != usual or not usual:
            raise UsageError(f"the column {path!r} has {lengths[path]:,} rows, and the others have {usual:,}.")
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            raise UsageError(f"the column {path!r} is not finite in row {np.argwhere(~np.isfinite(leaf))[0, 0]:,}.")


def _one_a_row(columns: Columns, name: str) -> np.ndarray:
    column = columns[name]
    if type(column) is dict or column.size != len(column):
        raise UsageError(f"the column {name!r} must have one number for each row.")
    return np.asarray(column.reshape(-1))


def _narrowed(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf


def _fitted(column: Tree, space: Space, name: str) -> Tree:
    """Check a column against a space, and give it the space's shapes and dtypes."""
    layout, given = allocate(space, 0), dict(trees.leaves(column, name))
    parts: dict[str, Any] = dict(zip(dict(trees.leaves(layout, name)), leaf_spaces(space), strict=True))
    if missing := [path for path in parts if path not in given]:
        raise UsageError(f"the column {missing[0]!r} is missing, which {space} has. It has {list(given)}.")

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
                log.warning("The dataset's %r lie up to %g outside of %s, and are clipped.", path, excess, part)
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
    if "action_mask" in columns and isinstance(space, Discrete):
        mask = columns["action_mask"]
        if (illegal := mask.any(axis=1) & ~mask[np.arange(len(mask)), columns["action"] - space.start]).any():
            raise UsageError(f"row {illegal.argmax():,} of 'actions' is one that 'action_masks' rules out.")
