"""How many threads a process computes on."""

import os
from contextlib import suppress
from pathlib import Path

from pipeline.router import Role
from pipeline.task import current_task


def usable_cores() -> int:
    """Those that this process may run on, or a container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def allowed_threads(wanted: int) -> int:
    """`cfg.threads`, but no more than the cores. Under `launch`, only a learner has use for a second."""
    router = current_task().router
    if router.is_active and Role.LEARNER not in router.roles:
        return 1
    return min(wanted, usable_cores())
