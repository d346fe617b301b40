"""Locks, flushes and renames files."""

import errno
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]
try:
    import msvcrt
except ImportError:
    msvcrt = None  # type: ignore[assignment]

HAS_FLOCK = fcntl is not None
# On Windows nobody else can read a locked byte. filelock and portalocker lock a file's first, so they can't serve here.
_BYTE_BEYOND_ALL_DATA = 1 << 40
_SECONDS_FOR_READERS = 5.0


def try_lock(file: BinaryIO) -> bool:
    """Lock an open file until it is closed or the process ends, or return False if another holds the lock.

    Others can still read the file. Raises OSError if the file system has no locks.
    """
    if HAS_FLOCK:
        return lock_descriptor(file.fileno(), waits=False)
    if msvcrt is None:
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
    descriptor = file.fileno()
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, _BYTE_BEYOND_ALL_DATA, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
    return True


def lock_descriptor(descriptor: int, *, shared: bool = False, waits: bool = True) -> bool:
    """Lock an open file or folder, and return whether that was possible. It needs `CAN_SHARE_FILES`."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if waits else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def unlock_descriptor(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync_file(descriptor: int) -> None:
    """Make what was written to a file survive a power cut. Windows needs the file to be open for writing."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        with suppress(OSError):  # Network and FAT volumes have only fsync.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make a folder's entries survive a power cut. Windows can't open a folder, and journals them by itself."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.EBADF):  # Shares and some Unixes give the last two.
            raise


def replace_path(source: Path, target: Path) -> Path:
    """Rename a file or a folder in one step, as `Path.replace` does, and return `target`.

    Windows refuses while a plot or a virus scanner is reading either, so there it is tried for some seconds.
    """
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return source.replace(target)
        except PermissionError as error:
            if not hasattr(error, "winerror") or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def is_own_file(path: Path) -> bool:
    """Tell whether this user owns a file or a folder that is not, like /tmp, meant for everyone.

    Python does not know owners on Windows. There, what is on a drive of this machine counts, and a share does not.
    """
    if not hasattr(os, "geteuid"):
        return not path.resolve().drive.startswith("\\\\")
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
