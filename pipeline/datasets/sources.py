"""Tells what kind of thing a dataset's source is, and opens it with the reader for that."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.batch import Batch, to_arrays
from pipeline.data.spaces import Space
from pipeline.data.trees import Columns, Tree
from pipeline.datasets import minari
from pipeline.datasets.columns import StoredColumn, in_memory, read_columns
from pipeline.datasets.csv_files import open_csv
from pipeline.datasets.hdf5 import open_hdf5
from pipeline.datasets.npz import open_npz
from pipeline.datasets.parquet import open_parquet
from pipeline.datasets.steps import Warn
from pipeline.kernel.errors import UsageError
from pipeline.kernel.invocation import current_invocation
from pipeline.system.imports import import_object

_MINARI = "minari:"


class _Format(NamedTuple):
    name: str
    open: Callable[[Path], AbstractContextManager[dict[str, StoredColumn]]]
    is_table: bool = False


_FORMATS = {
    ".npz": _Format(".npz", open_npz),
    **dict.fromkeys((".hdf5", ".h5", ".hdf"), _Format("HDF5", open_hdf5)),
    **dict.fromkeys((".csv", ".tsv", ".txt"), _Format("CSV", open_csv, is_table=True)),
    **dict.fromkeys((".parquet", ".pq"), _Format("Parquet", open_parquet, is_table=True)),
}


class Contents(NamedTuple):
    """The columns that a source has a use for, and the spaces if it states them."""

    columns: Columns
    observation_space: Space | None = None
    action_space: Space | None = None


def is_dataset(source: str | os.PathLike[str]) -> bool:
    """Tell whether `source` names a dataset, and not the folder of a saved replay buffer."""
    text, path = os.fspath(source), Path(source).expanduser()
    if os.path.isdir(path):
        return _is_minari(path) or path.suffix.lower() in (".parquet", ".pq")
    is_id = text.startswith(_MINARI) or re.search(r"-v\d+$", text)
    return bool(os.path.isfile(path) or path.suffix.lower() in _FORMATS or is_id or names_function(text))


def names_function(source: str) -> bool:
    """Tell a "module:function" from a Minari id, and from a path that has a colon, as those on Windows do."""
    path = Path(source).expanduser()
    is_path = os.path.exists(path) or path.suffix.lower() in _FORMATS or re.search(r":.*[\\/]", source)
    return ":" in source and not source.startswith(_MINARI) and not is_path


def read_source(source: object, warn: Warn) -> Contents:
    if isinstance(source, Batch | Mapping):
        given = source if isinstance(source, Mapping) else to_arrays(source)
        stored = {str(name): StoredColumn(0, _converter(str(name), column)) for name, column in given.items()}
        return Contents(read_columns(stored, warn, is_table=False))
    if hasattr(source, "iterate_episodes"):
        with _as_damage("Minari's format"):
            columns, *spaces = minari.read_minari(source, warn)
        stored = {name: in_memory(column) for name, column in columns.items()}
        return Contents(read_columns(stored, warn, is_table=False), *spaces)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"it is a {type(source).__name__}. Pass a path, a Minari dataset, or a dict of columns.")
    text, path = os.fspath(source), Path(source).expanduser()
    if names_function(text):
        return read_source(import_object(text, "dataset")(), warn)
    if (kind := _FORMATS.get(path.suffix.lower())) and not _is_minari(path):
        _check_not_beside_config(path)
        with _as_damage(kind.name):
            if not path.stat().st_size and path.is_file():
                raise UsageError("the file is empty.")
            with kind.open(path) as stored:
                return Contents(read_columns(stored, warn, is_table=kind.is_table))
    if (path.suffix or os.path.isfile(path)) and not _is_minari(path):
        raise UsageError(
            f'it is not a Minari id or folder, a "module:function", or a file that ends in {", ".join(_FORMATS)}.'
        )
    with _as_damage("Minari's format"):
        dataset = minari.open_minari(text.removeprefix(_MINARI))
    return read_source(dataset, warn)


def _check_not_beside_config(path: Path) -> None:
    for load in () if os.path.exists(path) else current_invocation().config_loads:
        if load.file and os.path.exists(beside := Path(load.file).parent / path):
            raise UsageError(
                f"there is no such file in the working directory, where a relative path starts. Did you mean {beside}, "
                "beside the config file?"
            )


@contextmanager
def _as_damage(format_name: str) -> Iterator[None]:
    """Give the cause of any failure in reading. For a damaged file, libraries raise errors of almost every type."""
    try:
        yield
    except UsageError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"it can't be read: {error.strerror or error}.") from error
    except Exception as error:
        fix = "Use a part of it" if isinstance(error, MemoryError) else "If it is damaged or cut short, get it again"
        cause = str(error).rstrip(".") or type(error).__name__
        raise UsageError(f"it can't be read as {format_name}: {cause}. {fix}.") from error


def _is_minari(folder: Path) -> bool:
    return os.path.isfile(folder / "data" / "metadata.json")


def _converter(name: str, column: object) -> Callable[[], Tree]:
    return lambda: _as_tree(name, column)


def _as_tree(name: str, column: object) -> Tree:
    if isinstance(column, tuple) and any(isinstance(part, Mapping | tuple | np.ndarray) for part in column):
        column = dict(enumerate(column))
    if isinstance(column, Mapping):
        return {str(key): _as_tree(f"{name}.{key}", part) for key, part in column.items()}
    try:
        return to_arrays(column)
    except ValueError:
        raise UsageError(f"the column {name!r} is ragged. Give its rows one shape.") from None
