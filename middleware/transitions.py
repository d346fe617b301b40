"""Where steps wait between the rolloutor and the end of a collection."""

from operator import itemgetter
from typing import Any

import numpy as np

from pipeline import trees
from pipeline.batch import Batch
from pipeline.errors import UsageError
from pipeline.trees import Columns, Tree


class TransitionList:
    """Preallocated columns of shape [env, time, ...], with a write cursor for each env.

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
        self._accepted_layout: object = None
        self._absent: list[str] = []

    def __len__(self) -> int:
        return int(self._lengths().sum())

    def append(self, env_ids: np.ndarray, columns: Columns) -> None:
        """Add one step: for each of these envs, in ascending order, a row of every NumPy column."""
        count = len(env_ids)
        layout = trees.row_layout(columns, count)
        if layout != self._accepted_layout:
            self._adapt_to(columns, count)
            self._accepted_layout = layout
        index: tuple[Any, Any]
        if count == self.env_num and self._shared_cursor is not None:
            furthest = self._shared_cursor
            index = (slice(None), furthest)
            self._shared_cursor += 1
        else:
            self._cursors, self._shared_cursor = self._lengths(), None
            index = (env_ids, self._cursors[env_ids])
            furthest = index[1].max()
            self._cursors[env_ids] += 1
        if furthest >= self._capacity:
            self._columns = trees.map_leaves(_doubled, self._columns)
            self._capacity *= 2
        trees.assign(self._columns, index, columns)
        for name in self._absent:
            for _, leaf in trees.leaves(self._columns[name]):
                leaf[index] = 0

    def to_trajectories(self) -> tuple[Batch, list[int]]:
        """All of env 0's rows in time order, then env 1's, and so on; and the index of each env's last."""
        steps = self._shared_cursor
        if steps is None:
            filled = np.arange(self._capacity) < self._cursors[:, None]
            return Batch(trees.map_leaves(itemgetter(filled), self._columns)), (self._cursors.cumsum() - 1).tolist()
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
                trees.assign(self._columns, (env, slice(length - start)), self._copy(env, start, length))
                self._cursors[env] -= start
        return episodes

    def clear(self) -> None:
        self._shared_cursor = 0

    def _lengths(self) -> np.ndarray:
        return self._cursors if self._shared_cursor is None else np.full(self.env_num, self._shared_cursor)

    def _copy(self, env: int, start: int, stop: int) -> Tree:
        return trees.map_leaves(lambda leaf: leaf[env, start:stop].copy(), self._columns)

    def _adapt_to(self, columns: Columns, count: int) -> None:
        new = {name: column for name, column in columns.items() if name not in self._columns}
        stored = {**self._columns, **trees.zeros_like_rows(new, self.env_num, self._capacity)}
        if problem := trees.describe_mismatch({name: stored[name] for name in columns}, 2, columns, count):
            raise UsageError(f"A step can't be recorded: {problem}. Return each column with one row per env.")
        for path, leaf in trees.leaves(new):
            if leaf.dtype.kind not in "biuf":
                raise UsageError(f"A step can't be recorded: the column {path!r} is {leaf.dtype}, not numbers.")
        self._columns = stored
        self._absent = [name for name in stored if name not in columns]


def _doubled(leaf: np.ndarray) -> np.ndarray:
    return np.concatenate([leaf, np.zeros_like(leaf)], axis=1)
