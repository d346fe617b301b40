"""Measures where a task's time goes, by middleware and by activity. Nothing is timed until `profile` is called."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import wraps
from time import perf_counter
from typing import Literal, ParamSpec, TypeVar, get_args

from pipeline.kernel.chain import Step
from pipeline.kernel.declarations import name_of
from pipeline.kernel.task import Task

Activity = Literal["env", "inference", "update"]
P = ParamSpec("P")
T = TypeVar("T")


# The threads of `task.parallel` inherit it. It is None during an activity, so that one within it is not counted twice.
_row: ContextVar["_Row | None"] = ContextVar("rlpipe_profile", default=None)


class _Row:
    """A middleware's seconds, which run while it is entered."""

    def __init__(self, name: str) -> None:
        self.name, self.total = name, 0.0
        self.by_activity: dict[Activity, float] = defaultdict(float)

    def __enter__(self) -> None:
        _row.set(self)
        self._began = perf_counter()

    def __exit__(self, *exc_info: object) -> None:
        self.total += perf_counter() - self._began
        _row.set(None)


def counts_as(activity: Activity) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function, so that a profile books its time to this activity of the middleware that calls it."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            if (row := _row.get()) is None:
                return function(*args, **kwargs)
            _row.set(None)
            began = perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                row.by_activity[activity] += perf_counter() - began
                _row.set(row)

        return timed

    return decorate


class _Profile:
    def __init__(self) -> None:
        self.rows: dict[int, _Row] = {}
        self.began: float | None = None

    def row_of(self, middleware: object) -> _Row:
        return self.rows.setdefault(id(middleware), _Row(name_of(middleware)))

    def print(self, title: str, listed: Sequence[object], notes: Iterable[str]) -> None:
        assert self.began is not None
        whole, activities = perf_counter() - self.began, get_args(Activity)
        # A part of another middleware has a row for its hooks alone.
        rows = [row for key, row in self.rows.items() if row.total >= 0.001 or key in map(id, listed)]
        total = _Row("all")
        if not any(row.total for row in rows):
            return
        rows.append(rest := _Row("the loop itself"))
        rest.total = max(0.0, whole - sum(row.total for row in rows))
        total.total = sum(row.total for row in rows)
        total.by_activity = {each: sum(row.by_activity[each] for row in rows) for each in activities}
        width = max(len(title), *(len(row.name) for row in rows))
        lines = [title.ljust(width) + "".join(f"{each:>10}" for each in ("share", "total", *activities, "other"))]
        for row in [*rows, total]:
            parts = [row.by_activity[each] for each in activities]
            cells = "".join(
                f"{each:10.3f}" if each else f"{'-':>10}"
                for each in (row.total, *parts, max(0, row.total - sum(parts)))
            )
            lines.append(f"{row.name:{width}}{row.total / whole:10.1%}{cells}")
        print("\n".join([*lines, "", *notes]), file=sys.stderr)


def profile(task: Task, notes: Callable[[Sequence[Step]], Iterable[str]] = lambda middleware: ()) -> None:
    """Time this started task from now on. When its block ends, print the table and the `notes` on its middleware.

    A second call does nothing.
    """
    timings = task.shared(_Profile)
    if timings.began is not None:
        return
    timings.began = perf_counter()
    task.measure(timings.row_of)
    title = f"Seconds on node {task.router.node_id}" if task.router.is_active else "Seconds"
    task.defer(lambda: timings.print(title, task.middleware, notes(task.middleware)))
