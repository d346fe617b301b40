"""Files through which processes share arrays."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.system.portability.files import HAS_FLOCK, lock_descriptor

# Whether processes can lock and map one file, which grows meanwhile. Python on Windows lacks the calls.
CAN_SHARE_FILES = HAS_FLOCK and hasattr(mmap, "MADV_RANDOM")
HAS_MEMORY_FILES = hasattr(os, "memfd_create")
_HAS_DESCRIPTOR_PATHS = HAS_MEMORY_FILES and os.path.isdir("/proc/self/fd")
_FOLDER_PREFIX, _FILE_NAME = "rlpipe-shared-", "arrays"


def anonymous_file(size: int = 0, *, on_disk: bool = False) -> int:
    """Open a file without a name, which therefore can't outlive its users, and return its descriptor."""
    descriptor: int
    if HAS_MEMORY_FILES and not on_disk:
        descriptor = os.memfd_create("rlpipe")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


@contextmanager
def temporary_shared_file(*, on_disk: bool) -> Iterator[str]:
    """Yield the path of an empty file, which is gone after the block, but for those who have opened it.

    On Linux it has no name of its own. On macOS it needs one, so what a killed process leaves is deleted by the next.
    """
    if _HAS_DESCRIPTOR_PATHS:
        with open(anonymous_file(on_disk=on_disk), "rb") as file:
            yield f"/proc/self/fd/{file.fileno()}"
        return
    _delete_abandoned_files()
    claim = os.open(folder := tempfile.mkdtemp(prefix=_FOLDER_PREFIX), os.O_RDONLY)
    try:
        lock_descriptor(claim)
        Path(folder, _FILE_NAME).touch()  # Only now, so that nobody takes the folder for abandoned.
        yield os.path.join(folder, _FILE_NAME)
    finally:
        os.close(claim)
        _delete_abandoned_files()  # Which spares this one while a forked process has it.


def _delete_abandoned_files() -> None:
    with suppress(OSError):
        for file in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/{_FILE_NAME}"):
            claim = os.open(file.parent, os.O_RDONLY)
            try:
                if lock_descriptor(claim, waits=False):
                    shutil.rmtree(file.parent, ignore_errors=True)
            finally:
                os.close(claim)


def path_to_reopen(descriptor: int, path: str) -> str:
    """Return where other processes find the file that was opened at `path`. On Linux that outlasts its name."""
    return f"/proc/{os.getpid()}/fd/{descriptor}" if _HAS_DESCRIPTOR_PATHS else path


def map_for_random_access(descriptor: int, size: int, offset: int) -> mmap.mmap:
    """Map a part of a file, and keep the system from reading ahead. It needs `CAN_SHARE_FILES`."""
    mapping = mmap.mmap(descriptor, size, offset=offset)
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping
