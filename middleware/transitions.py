"""Where steps wait between the rolloutor and the end of a collection."""

from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from pipeline import trees
from pipeline.batch import Batch
from pipeline.errors import UsageError
from pipeline.trees import Columns, Tree


class TransitionList:
    """Preallocated columns of shape [env, time, ...], with a write cursor for each env.

    A column that a step leaves out is zero in that step: the end flags in most steps, or a
    policy's outputs during random warm-up. What is handed out is a copy.
    """

    def __init__(self, env_num: int) -> None:
        self.env_num = env_num
        self._columns: Columns = {}
        self._capacity = 1
        self._cursors = np.zeros(env_num, np.intp)
        # While all envs step together they share one cursor, and a write is a plain slice.
        self._shared_cursor: int | None = 0
        self._checked: dict[str, tuple[tuple[int, ...], np.dtype]] = {}

    def __len__(self) -> int:
        return int(self._lengths().sum())

    def append(self, env_ids: np.ndarray, columns: Columns) -> None:
        """Add one step: for each of these envs, in ascending order, a row of every NumPy column."""
        count, step = len(env_ids), self._shared_cursor
        index: tuple[Any, Any]
        if count == self.env_num and step is not None:
            index, checked = (_ALL, step), self._checked
        else:
            self._cursors, self._shared_cursor = self._lengths(), None
            index, checked = (env_ids, self._cursors[env_ids]), {}
            step = index[1].max()
        if step >= self._capacity:
            self._columns = trees.map_leaves(_doubled, self._columns)
            self._capacity *= 2
        stored = self._columns
        for name, column in columns.items():
            if type(column) is dict:
                self._admit(name, column, count)
                trees.assign(stored[name], index, column)
                continue
            if (column.shape, column.dtype) != checked.get(name):
                self._admit(name, column, count)
                checked[name] = (column.shape, column.dtype)
            stored[name][index] = column
        if self._shared_cursor is None:
            self._cursors[env_ids] += 1
        else:
            self._shared_cursor += 1

    def to_trajectories(self) -> tuple[Batch, list[int]]:
        """All of env 0's rows in time order, then env 1's, and so on; and the index of each env's last."""
        steps = self._shared_cursor
        if steps is None:
            filled = np.arange(self._capacity) < self._cursors[:, None]
            return Batch(trees.map_leaves(itemgetter(filled), self._columns)), (self._cursors.cumsum() - 1).tolist()
        if self.env_num == 1:
            return Batch(self._copy(0, 0, steps)), [steps - 1]
        rows = self.env_num * steps
        columns = trees.map_leaves(lambda leaf: leaf[:, :steps].copy().reshape(rows, *leaf.shape[2:]), self._columns)
        return Batch(columns), [steps * (env + 1) - 1 for env in range(self.env_num)]

    def pop_episodes(self) -> list[Batch]:
        """Remove the finished episodes and return them, env by env. Unfinished ones stay."""
        episodes = []
        self._cursors, self._shared_cursor = self._lengths(), None
        for env, length in enumerate(self._cursors.tolist()):
            start = 0
            for last in np.flatnonzero(self._columns["done"][env, :length]).tolist() if length else ():
                episodes.append(Batch(self._copy(env, start, last + 1)))
                start = last + 1
            if start:
                for _, leaf in trees.leaves(self._columns):
                    leaf[env, : length - start] = leaf[env, start:length]
                    leaf[env, length - start : length] = 0
                self._cursors[env] -= start
        return episodes

    def clear(self) -> None:
        self._shared_cursor = 0
        trees.map_leaves(_fill_with_zeros, self._columns)

    def _lengths(self) -> np.ndarray:
        return self._cursors if self._shared_cursor is None else np.full(self.env_num, self._shared_cursor)

    def _copy(self, env: int, start: int, stop: int) -> Tree:
        index = (env, slice(start, stop))
        return trees.map_leaves(lambda leaf: leaf[index].copy(), self._columns)

    def _admit(self, name: str, column: Tree, count: int) -> None:
        """Allocate a new column, and refuse one that NumPy would silently broadcast or truncate."""
        stored = self._columns.get(name)
        if stored is None:
            stored = trees.zeros_like_rows(column, self.env_num, self._capacity)
        if problem := trees.describe_mismatch({name: stored}, 2, {name: column}, count):
            raise UsageError(f"A step can't be recorded: {problem}. Return each column with one row per env.")
        self._columns[name] = stored


_ALL = slice(None)
_fill_with_zeros = methodcaller("fill", 0)


def _doubled(leaf: np.ndarray) -> np.ndarray:
    return np.concatenate([leaf, np.zeros_like(leaf)], axis=1)
