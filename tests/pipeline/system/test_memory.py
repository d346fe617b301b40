"""The limits of a process's own cgroups, read from folders that are laid out like the kernel's."""

import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.system.portability import cpu_quota, memory_headrooms
from tests.support.helpers import ROOT


def process_in(groups, mount, files):
    """Write /proc/self and the cgroups' `files`. `mount` has a line's root, and its kind with the options."""
    root, kind = mount
    mounts = f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n36 27 0:32 {root} {Path('sys').resolve()} rw shared:9 - {kind}\n"
    for name, content in {"self/cgroup": groups, "self/mountinfo": mounts, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}")
    return Path("self")


def headrooms(process):
    return list(memory_headrooms(process))[1:]  # The first is the machine's.


def test_version_2_counts_the_own_group_and_its_ancestors_and_frees_cached_files():
    files = {
        "sys/job/step/memory.max": "max\n",
        "sys/job/step/memory.current": 600,
        "sys/job/step/cpu.max": "max 100",
        "sys/job/memory.max": 1000,
        "sys/job/memory.current": 700,
        "sys/job/cpu.max": "250 100",
        "sys/job/memory.stat": "anon 400\nfile 300\nshmem 100\nactive_file 50\ninactive_file 150\n",
        "sys/other/memory.max": 5,
        "sys/other/memory.current": 0,
        "sys/other/cpu.max": "100 100",
    }
    process = process_in("0::/job/step\n", ("/", "cgroup2 cgroup2 rw"), files)
    # 1000 - 700 + 50 + 150. Shared memory counts under `file`, but can't be given up.
    assert (headrooms(process), cpu_quota(process)) == ([500], 2)


@pytest.mark.parametrize(("root", "own"), [("/", "sys/docker/7"), ("/docker/7", "sys"), ("/elsewhere", "sys")])
def test_version_1_is_found_also_where_a_container_mounts_only_its_own_group(root, own):
    files = {
        "memory.limit_in_bytes": 1000,
        "memory.usage_in_bytes": 900,
        "cpu.cfs_quota_us": -1,
        "memory.stat": "inactive_file 1\ntotal_inactive_file 30\n",
        "cpu.cfs_period_us": 100,
    }
    groups, kind = "5:pids:/other\n4:cpu,memory:/docker/7\n0::/\n", "cgroup cgroup rw,cpu,memory"
    process = process_in(groups, (root, kind), {f"{own}/{name}": each for name, each in files.items()})
    assert (headrooms(process), cpu_quota(process)) == ([130], None)


def test_ulimit_counts_less_what_is_mapped_and_nothing_heavy_is_imported():
    script = """
import mmap, resource, sys
from pipeline.system.memory import available_memory
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
before, mapped = available_memory(), mmap.mmap(-1, 2**28)
print(before < 2**30, round((before - available_memory()) / 2**26), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "True 4 False\n", result.stderr
