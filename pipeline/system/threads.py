"""How many threads a process computes on."""

import os

from pipeline.kernel.task import current_task
from pipeline.system.portability import allowed_cpus, cpu_quota


def usable_cores() -> int:
    """Count the cores that this process may run on, or a container's quota if that is less."""
    cores = len(allowed_cpus() or range(os.cpu_count() or 1))
    return min(cores, cpu_quota() or cores)


def allowed_threads(wanted: int) -> int:
    """Limit `cfg.threads` to the cores, which the nodes of one role on this machine divide among them."""
    return min(wanted, max(1, usable_cores() // current_task().router.local_peers))
