"""Rows on their way into or out of a storage: a dict of columns, or a list of items."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.data import trees
from pipeline.data.array_ops import as_operand
from pipeline.data.batch import Batch, raw_column, to_arrays
from pipeline.data.stacking import stack_dense
from pipeline.data.trees import Columns
from pipeline.kernel.errors import UsageError

Rows = Columns | list[Any]
Slots = slice | np.ndarray
RowData = Batch | Mapping[str, Any] | Sequence[object]  # What users write: columns, or a list of rows.
Index = int | Sequence[int] | np.integer[Any] | np.ndarray | torch.Tensor  # How users name slots.


class LazyRows(list[Any]):
    """A sample whose items are left apart, uncopied, so they may differ in shape and keys.

    `rows.reward` stacks that one column along `stack_dim`, and `rows.dense()` all of them.
    """

    stack_dim = 0

    def __getattr__(self, name: str) -> Any:
        if not all(isinstance(item, Mapping) and name in item for item in self):
            raise AttributeError(f"Not all of these items have a column {name!r}.")
        return self._stacked([{name: item[name]} for item in self])[name]

    def dense(self) -> Batch:
        return self._stacked(self)

    def _stacked(self, items: Sequence[Any]) -> Batch:
        batch = Batch(as_columns(items))
        if self.stack_dim == 0:
            return batch
        return batch.map(lambda leaf: leaf.movedim(0, min(self.stack_dim, leaf.ndim - 1)))


def is_record(item: object) -> bool:
    return isinstance(item, (dict, Batch, Mapping))


def as_columns(data: Any) -> Columns:
    """Convert a batch, a dict of columns or a list of rows to a dict of arrays."""
    if type(data) is Batch or is_record(data):
        columns: Columns = to_arrays(data)
        return columns
    if not isinstance(data, list | tuple) or not all(map(is_record, data)):
        raise UsageError(
            f"Expected a Batch, a dict of columns or a list of rows that are dicts, but got {data!r:.80}. "
            "Other objects need a ListStorage."
        )
    try:
        return dict(stack_dense([to_arrays(item) for item in data])) if data else {}
    except UsageError:
        raise UsageError(
            "These rows differ in their keys or shapes, or hold more than numbers, so they can't be stacked. "
            "Keep them in a LazyStackStorage, or in a ListStorage with a collate function."
        ) from None


def column(rows: Rows, key: str) -> np.ndarray | None:
    """Return the column at a dotted path, or None if there is none."""
    if isinstance(rows, list):
        values = [column(item, key) if is_record(item) else None for item in rows]
        return None if any(value is None for value in values) else np.array(values)
    found: Any = rows
    for name in key.split("."):
        if not is_record(found) or name not in found:
            return None
        found = raw_column(found, name) if type(found) is Batch else found[name]
    array: np.ndarray = to_arrays(found)
    return array


def checked_slots(index: np.ndarray, capacity: int) -> np.ndarray:
    """Check an index and flatten it. -1 is allowed, because a write returns it for a row that was not kept."""
    if index.size and (index.dtype.kind not in "iu" or index.min() < -1 or index.max() >= capacity):
        raise UsageError(f"An index is a whole number from 0 to {capacity - 1}, as writes and samples return them.")
    return index.ravel().astype(np.int64, copy=False)


def select(rows: Rows, index: np.ndarray) -> Rows:
    if isinstance(rows, list):
        return [rows[each] for each in index]
    return dict(trees.map_leaves(lambda leaf: leaf[as_operand(index, leaf)], rows))


def merged(rows: Rows, other: Rows) -> Rows:
    """Return `rows`, with the columns of `other` added or put in their place."""
    if not isinstance(rows, list):
        return rows | dict(other)
    if not isinstance(other, list):
        other = [{name: values[row] for name, values in other.items()} for row in range(len(rows))]
    return [{**item, **more} if is_record(item) else item for item, more in zip(rows, other, strict=True)]


def reduced(values: np.ndarray, leading_axes: int, reduction: str) -> np.ndarray:
    """Reduce the numbers of each row to one."""
    if values.ndim <= leading_axes:
        return values
    result: np.ndarray = getattr(np, reduction)(values.reshape(*values.shape[:leading_axes], -1), axis=-1)
    return result


def deep_copy(value: Any) -> Any:
    """Copy containers, arrays and tensors, so that a caller's edits don't reach the buffer. Keep other objects."""
    if isinstance(value, dict):
        return {name: deep_copy(child) for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(deep_copy, value))
    if isinstance(value, Batch | torch.Tensor):
        return deep_copy(to_arrays(value))
    return value.copy() if isinstance(value, np.ndarray) else value
