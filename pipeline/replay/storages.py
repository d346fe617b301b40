"""Where a buffer's rows are held."""

import numpy as np

from pipeline import trees
from pipeline.errors import UsageError
from pipeline.trees import Columns


class ArrayStorage:
    """One array per column, allocated at full capacity by the first write."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: Columns = {}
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
        self.columns.update(trees.zeros_like_rows(new, self.capacity))
        self._accepted_layout = None

    def write(self, slots: slice | np.ndarray, rows: Columns) -> None:
        if not self.columns:
            self.add_columns(rows)
        trees.assign(self.columns, slots, rows)

    def read(self, slots: np.ndarray) -> Columns:
        rows: Columns = trees.take(self.columns, slots)
        return rows
