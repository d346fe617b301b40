"""Files through which processes share arrays."""

import mmap
import os
import tempfile

from pipeline.system.portability.files import HAS_FLOCK

# Whether processes can lock and map one file, which grows meanwhile. Python on Windows lacks the calls.
CAN_SHARE_FILES = HAS_FLOCK and hasattr(os, "pread")
HAS_MEMORY_FILES = hasattr(os, "memfd_create")


def anonymous_file(size: int = 0, *, on_disk: bool = False) -> int:
    """Open a file without a name, which therefore can't outlive its users, and return its descriptor."""
    if HAS_MEMORY_FILES and not on_disk:
        descriptor = os.memfd_create("rlpipe")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def path_of_descriptor(descriptor: int) -> str | None:
    """Return a path by which other processes can open even a nameless file of this one. Only Linux has those."""
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return path if HAS_MEMORY_FILES and os.path.exists(path) else None


def map_for_random_access(descriptor: int, size: int, offset: int) -> mmap.mmap:
    """Map a part of a file, and keep the system from reading ahead. It needs `CAN_SHARE_FILES`."""
    mapping = mmap.mmap(descriptor, size, offset=offset)
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping
