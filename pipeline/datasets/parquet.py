"""Parquet files with one row for each step. Cells may be lists, and a struct's fields are the parts of a Dict."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.data.trees import Tree
from pipeline.datasets.columns import StoredColumn, role_of
from pipeline.datasets.text_cells import numbers_in
from pipeline.kernel.errors import UsageError
from pipeline.system.imports import import_extra

if TYPE_CHECKING:
    import pyarrow as pa

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 1, "FLOAT": 4}  # INT32 also holds bytes. All other types take 8.


@contextmanager
def open_parquet(path: Path) -> Iterator[dict[str, StoredColumn]]:
    parquet = import_extra("pyarrow.parquet", "offline", "reading Parquet")
    if path.is_dir():
        yield _columns_in_folder(path)
        return
    with path.open("rb") as stream, parquet.ParquetFile(stream) as file:
        sizes = Counter[str]()
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                sizes[chunk.path_in_schema] += chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 8)

        def read(name: str) -> Tree:
            return _as_tree(name, file.read([name]).column(name).combine_chunks())

        def size(name: str) -> int:
            return sum(each for leaf, each in sizes.items() if f"{leaf}.".startswith(f"{name}."))

        yield {name: StoredColumn(size(name), partial(read, name)) for name in file.schema_arrow.names}


def _columns_in_folder(folder: Path) -> dict[str, StoredColumn]:
    """Open a table that is split into files, which may be partitioned by columns as in `episode=3/`."""
    dataset = import_extra("pyarrow.dataset", "offline", "reading Parquet").dataset(folder, partitioning="hive")
    if not dataset.files:
        raise UsageError("the folder has no Parquet files.")
    roles = set(map(role_of, dataset.schema.names))
    folders = {Path(file).parent for file in dataset.files}
    keys = {role_of(part.partition("=")[0]) for each in folders for part in each.parts if "=" in part}
    has_whole_episodes = len(folders) == len(dataset.files) and keys and keys <= {"episode", "env"}
    if len(dataset.files) > 1 and not (
        has_whole_episodes or "next_observations" in roles or roles >= {"episode", "step"}
    ):
        raise UsageError(
            f"its rows are spread over {len(dataset.files):,} files, so their order is not known. "
            "Add the columns 'episode' and 'step', or 'next_obs', or save it as one file."
        )

    def read(name: str) -> Tree:
        return _as_tree(name, dataset.to_table([name]).column(name).combine_chunks())

    least_bytes = dataset.count_rows()
    return {name: StoredColumn(least_bytes, partial(read, name)) for name in dataset.schema.names}


def _as_tree(name: str, cells: "pa.Array") -> Tree:
    import pyarrow as pa

    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    shape = [len(cells)]
    while True:
        if cells.null_count:
            row = _first(cells.is_null().to_numpy(zero_copy_only=False), shape)
            raise UsageError(f"the column {name!r} has no value in row {row:,}. Fill it in, or remove the row.")
        if not isinstance(cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            break
        lengths = cells.value_lengths().to_numpy()
        if (differs := lengths != lengths[:1]).any():
            raise UsageError(f"the column {name!r} is ragged in row {_first(differs, shape):,}. Give it one shape.")
        cells, shape = cells.flatten(), [*shape, int(lengths.max(initial=0))]
    if pa.types.is_struct(cells.type) and len(shape) == 1:
        parts = zip(cells.type, cells.flatten(), strict=True)
        return {field.name: _as_tree(f"{name}.{field.name}", part) for field, part in parts}
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.float64())
    values = cells.to_numpy(zero_copy_only=False)
    if (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)) and len(shape) == 1:
        return numbers_in(name, values, range(len(values)))
    return np.require(values, requirements="W").reshape(shape)


def _first(flags: np.ndarray, shape: list[int]) -> int:
    return int(np.unravel_index(flags.argmax(), shape)[0])
