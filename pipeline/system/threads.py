"""How many threads a process computes on."""

import os
from contextlib import suppress
from pathlib import Path

from pipeline.kernel.task import current_task


def usable_cores() -> int:
    """Count the cores that this process may run on, or a container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def allowed_threads(wanted: int) -> int:
    """Limit `cfg.threads` to the cores, which the nodes of one role on this machine divide among them."""
    return min(wanted, max(1, usable_cores() // current_task().router.local_peers))
