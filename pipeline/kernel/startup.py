"""Keeps the garbage collector from slowing the start and the end of a command or a node.

Importing torch and numba makes many objects that last. Searching them for cycles, again and again while they are
made and once more at exit, would take a third of a short run's time.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_usual_thresholds: list[tuple[int, int, int]] = []


def begin() -> None:
    """Put off garbage collection until `end` is called."""
    if not _usual_thresholds:
        _usual_thresholds.append(gc.get_threshold())
        gc.set_threshold(2_000_000)
        atexit.register(gc.freeze)


@contextmanager
def without(module: str) -> Iterator[None]:
    """While a command starts, hide an installed module from a library that would import it just in case."""
    is_hidden = bool(_usual_thresholds) and module not in sys.modules
    if is_hidden:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[module]


def end() -> None:
    """Let the garbage collector run as usual. Call it before any long loop; without `begin`, it does nothing."""
    if _usual_thresholds:
        gc.freeze()
        gc.set_threshold(*_usual_thresholds.pop())
