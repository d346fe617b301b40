"""Where steps wait between the rolloutor and the end of a collection."""

from typing import Any

import numpy as np

from pipeline import trees
from pipeline.batch import Batch
from pipeline.errors import UsageError
from pipeline.trees import Columns, Tree


class TransitionList:
    """Preallocated columns of shape [time, env, ...], with a write cursor for each env.

    A column that only some steps have, such as a policy's outputs after random warm-up, is zero in
    the others. What is handed out is a copy.
    """

    def __init__(self, env_num: int) -> None:
        self.env_num = env_num
        self._columns: Columns = {}
        self._capacity = 1
        self._cursors = np.zeros(env_num, np.intp)
        # While all envs step together they share one cursor, and a write is a plain slice.
        self._shared_cursor: int | None = 0
        self._admitted: dict[str, Any] = {}
        self._steady: Columns = {}
        self._steady_since = 0

    def __len__(self) -> int:
        return int(self._lengths().sum())

    def append(self, env_ids: np.ndarray, columns: Columns) -> None:
        """Add one step: for each of these envs, in ascending order, a row of every NumPy column."""
        for name, column in columns.items():
            self.admit(name, column, len(env_ids))
        self.write(env_ids, columns, {})

    def admit(self, name: str, column: Tree, rows: int) -> None:
        """Allocate a new column, and refuse one that NumPy would silently broadcast or truncate."""
        layout = (rows, trees.layout(column)) if type(column) is dict else (rows, column.shape, column.dtype)
        if layout == self._admitted.get(name):
            return
        stored = self._columns.get(name)
        if stored is None:
            stored = trees.zeros_like_rows(column, self._capacity, self.env_num)
        if problem := trees.describe_mismatch({name: stored}, 2, {name: column}, rows):
            raise UsageError(f"A step can't be recorded: {problem}. Return each column with one row per env.")
        self._columns[name], self._admitted[name] = stored, layout

    def write(self, env_ids: np.ndarray, columns: Columns, steady: Columns) -> None:
        """`append`, for columns like those that were admitted before.

        `steady` has those that seldom change. For as long as the caller passes the same dict, with
        the same content, they cost nothing: the whole stretch is filled in at its end.
        """
        index: Any = self._shared_cursor
        if index is not None and len(env_ids) == self.env_num:
            if steady is not self._steady:
                self._settle()
                self._steady = steady
            self._shared_cursor = length = index + 1
        else:
            self._unshare_cursor()
            index = (self._cursors[env_ids], env_ids)
            self._cursors[env_ids] += 1
            length = self._cursors.max()
            columns, steady = columns | steady, {}
        if length > self._capacity:
            self._columns = trees.map_leaves(lambda leaf: np.concatenate([leaf, np.zeros_like(leaf)]), self._columns)
            self._capacity *= 2
        trees.assign(self._columns, index, columns)
        if len(columns) + len(steady) != len(self._columns):
            for name in self._columns.keys() - columns.keys() - steady.keys():
                for _, leaf in trees.leaves(self._columns[name]):
                    leaf[index] = 0

    def to_trajectories(self) -> tuple[Batch, list[int]]:
        """All of env 0's rows in time order, then env 1's, and so on; and the index of each env's last."""
        steps = self._shared_cursor
        if steps is None:
            envs, times = np.nonzero(np.arange(self._capacity) < self._cursors[:, None])
            columns = trees.map_leaves(lambda leaf: leaf[times, envs], self._columns)
            return Batch(columns), (self._cursors.cumsum() - 1).tolist()
        self._settle()
        if self.env_num == 1:
            return Batch(trees.copy_of(self._columns, (slice(steps), 0))), [steps - 1]
        rows = self.env_num * steps
        columns = trees.map_leaves(
            lambda leaf: leaf[:steps].swapaxes(0, 1).copy().reshape(rows, *leaf.shape[2:]), self._columns
        )
        return Batch(columns), [steps * (env + 1) - 1 for env in range(self.env_num)]

    def pop_episodes(self) -> list[Batch]:
        """Remove the finished episodes and return them, env by env. Unfinished ones stay."""
        episodes = []
        self._unshare_cursor()
        for env, length in enumerate(self._cursors.tolist()):
            start = 0
            for last in np.flatnonzero(self._columns["done"][:length, env]).tolist() if length else ():
                episodes.append(Batch(trees.copy_of(self._columns, (slice(start, last + 1), env))))
                start = last + 1
            if start:
                unfinished = trees.copy_of(self._columns, (slice(start, length), env))
                trees.assign(self._columns, (slice(length - start), env), unfinished)
                self._cursors[env] -= start
        return episodes

    def clear(self) -> None:
        self._shared_cursor = self._steady_since = 0

    def _settle(self) -> None:
        if self._shared_cursor is not None and self._shared_cursor > self._steady_since:
            trees.assign(self._columns, slice(self._steady_since, self._shared_cursor), self._steady)
            self._steady_since = self._shared_cursor

    def _unshare_cursor(self) -> None:
        self._settle()
        self._cursors, self._shared_cursor = self._lengths(), None

    def _lengths(self) -> np.ndarray:
        return self._cursors if self._shared_cursor is None else np.full(self.env_num, self._shared_cursor)
