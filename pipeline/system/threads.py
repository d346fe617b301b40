"""How many threads a process computes on."""

import os
from contextlib import suppress
from pathlib import Path

from pipeline.kernel.task import current_task


def usable_cores() -> int:
    """Those that this process may run on, or a container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def allowed_threads(wanted: int) -> int:
    """`cfg.threads`, but no more than the cores. Nodes of one role that share this machine also share those."""
    router = current_task().router
    is_shared = router.link is not None and router.link.plan.backend == "process"
    return min(wanted, max(1, usable_cores() // (router.peers if is_shared else 1)))
