"""The cores and the memory that this process may use. Linux may limit them further than the hardware does."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_OWN_PROCESS = Path("/proc/self")
# For each version of cgroups: the files of the limit and of the use, and the prefix of the totals in memory.stat.
_MEMORY_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def allowed_cpus() -> set[int] | None:
    """Return the CPUs that this process may run on, or None where processes can't be pinned."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def pin_to_cpus(cpus: Collection[int]) -> None:
    os.sched_setaffinity(0, cpus)


def cpu_quota(process: Path = _OWN_PROCESS) -> int | None:
    """Return for how many whole cores the process's cgroups grant time, or None if they set no limit."""
    quotas = []
    for folder in _cgroup_folders("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
                quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
                quotas += [max(1, quota // period)] * (quota > 0)
    return min(quotas, default=None)


def memory_headrooms(process: Path = _OWN_PROCESS) -> Iterator[int]:
    """Yield the bytes that are left under each limit: the machine's RAM, `ulimit -v`, and the process's cgroups."""
    import psutil

    yield psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):
        own = psutil.Process()
        if (limit := own.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            yield limit - own.memory_info().vms
    for folder in _cgroup_folders("memory", process):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                unused = int((folder / limit_file).read_bytes()) - int((folder / use_file).read_bytes())
                yield unused + _page_cache(folder, prefix)


def _page_cache(cgroup: Path, prefix: str) -> int:
    """Return the bytes of cached files, which count as used, but which the kernel gives up when they are needed."""
    counts = dict(line.split() for line in _lines(cgroup / "memory.stat"))
    return sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _cgroup_folders(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders of the process's own cgroup and of its ancestors, whose limits hold too."""
    groups = [line.split(":", 2)[1:] for line in _lines(process / "cgroup")]
    for mount in _lines(process / "mountinfo"):
        (*_, root, place), (kind, *_, options) = mount.split()[:5], mount.partition(" - ")[2].split()
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options.split(",")):
            continue
        for controllers, group in groups:
            if ("" if kind == "cgroup2" else controller) in controllers.split(","):
                # A container may have only its own group mounted.
                own = PurePosixPath(group if PurePosixPath(group).is_relative_to(root) else root).relative_to(root)
                yield from (Path(place, each) for each in (own, *own.parents))


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
