"""Runs the passes of two networks side by side. The results are the same bits as on one thread."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

# Handing a job over and back costs as much as some two million multiplications.
_LEAST_WORK = 8_000_000


@cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "rlpipe-fused")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helper.cache_clear)


def run_all(jobs: Sequence[Callable[[], Any]], work: int, threads: int) -> list[Any]:
    """Run one job or two, of `work` multiplications each, and return their results."""
    if threads < 2 or work < _LEAST_WORK or len(jobs) < 2:
        return [job() for job in jobs]
    first, second = jobs
    other = _helper().submit(second)
    try:
        own = first()
    finally:
        other.exception()  # Waits, so that no kernel is still writing when an error travels on.
    return [own, other.result()]
