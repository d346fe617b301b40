"""Where a buffer's rows are held."""

import numpy as np

from pipeline import trees
from pipeline.errors import UsageError
from pipeline.trees import Columns, Tree

_NARROW_BYTES = 256


class ArrayStorage:
    """Arrays that the first write allocates at full capacity.

    The narrow columns of a row lie side by side in one record, so that reading a random row costs
    one cache miss and not one for each column.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: Columns = {}
        self._records: list[np.ndarray] = []
        self._wide: Columns = {}
        self._accepted_layout: object = None

    def check(self, rows: Columns, count: int) -> None:
        """Refuse rows that don't match the stored ones, before anything has changed."""
        layout = trees.layout(rows)
        if layout == self._accepted_layout:
            return
        if problem := trees.describe_mismatch(self.columns or rows, 1, rows, count):
            raise UsageError(f"The replay buffer refused a write: {problem}. Give every write the same columns.")
        self._accepted_layout = layout

    def add_columns(self, examples: Columns) -> None:
        """Allocate those of these columns that are new. Rows already stored get zeros."""
        new = {name: column for name, column in examples.items() if name not in self.columns}
        narrow = [name for name, column in new.items() if _is_narrow(column)]
        narrow.sort(key=lambda name: -new[name].itemsize)  # Aligned without padding.
        if narrow:
            record = np.dtype([(name, new[name].dtype, new[name].shape[1:]) for name in narrow], align=True)
            self._records.append(np.zeros(self.capacity, record))
        for name, column in new.items():
            if name in narrow:
                self.columns[name] = self._records[-1][name]
            else:
                self.columns[name] = self._wide[name] = trees.zeros_like_rows(column, self.capacity)
        self._accepted_layout = None

    def write(self, slots: slice | np.ndarray, rows: Columns) -> None:
        if not self.columns:
            self.add_columns(rows)
        trees.assign(self.columns, slots, rows)

    def read(self, slots: np.ndarray) -> Columns:
        """A copy of these rows. Use this and not `take` on a column, which would first copy all of it."""
        rows: Columns = trees.take(self._wide, slots) if self._wide else {}
        for records in self._records:
            taken = records.take(slots)
            for name in records.dtype.names or ():
                rows[name] = taken[name]
        return rows


def _is_narrow(column: Tree) -> bool:
    return type(column) is not dict and column[:1].nbytes <= _NARROW_BYTES
