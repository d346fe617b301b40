"""How many threads a process computes on."""

import os

from pipeline.router import Role
from pipeline.task import current_task


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed_threads(wanted: int | None) -> int:
    """`cfg.threads`, but no more than the cores. Under `launch`, only a learner has use for a second."""
    router = current_task().router
    if router.is_active and Role.LEARNER not in router.roles:
        return 1
    return min(wanted or usable_cores(), usable_cores())
