"""A buffer's arrays in one mapped file, which can outgrow RAM, outlive the process, and be shared.

The file starts with four int64 (magic, format version, revision of the table, whether a write is
under way) and two places for a JSON table of the arrays. The revision's parity says which holds.
"""

import json
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.kernel.errors import UsageError
from pipeline.replay.engine.arena import Arena, gigabytes
from pipeline.system import portability

FORMAT_VERSION = 1
_MAGIC = int.from_bytes(b"rlpipeRB", "little")
_TABLES_AT, _TABLE_BYTES = 1 << 16, 1 << 18
_ARRAYS_AT = _TABLES_AT + 2 * _TABLE_BYTES
_ALIGNMENT = 1 << 16  # A multiple of every page size.


class MappedArena(Arena):
    """Opens the file at `path`, and takes over what `held` holds. `folder` is where it lies, or None for RAM."""

    def __init__(self, capacity: int, path: str, folder: Path | None, held: ExitStack) -> None:
        super().__init__(capacity)
        self.folder = folder
        self.lock = self
        self._path, self._process = path, os.getpid()
        self._descriptor = _opened(path, os.O_RDWR, held)
        self._thread_lock, self._depth = threading.RLock(), 0
        self._places: dict[str, Any] = {}
        self._revision = 0
        portability.lock_descriptor(self._descriptor)
        try:
            self._open_header()
            self._read_table()
        finally:
            portability.unlock_descriptor(self._descriptor)
        self._held = held.pop_all()
        self._close = weakref.finalize(self, self._held.close)

    @classmethod
    def in_ram(cls, capacity: int) -> Self:
        _refuse_on_windows("replay.shared", "Leave it out")
        with ExitStack() as held:
            return cls(capacity, held.enter_context(portability.temporary_shared_file(on_disk=False)), None, held)

    @classmethod
    def temporary(cls, capacity: int) -> Self:
        """The file goes with the last process that uses it."""
        _refuse_on_windows("replay.storage", "Use replay.storage=array")
        with ExitStack() as held:
            path = held.enter_context(portability.temporary_shared_file(on_disk=True))
            return cls(capacity, path, Path(tempfile.gettempdir()), held)

    @classmethod
    def in_folder(cls, capacity: int, folder: Path, *, shared: bool) -> Self:
        _refuse_on_windows("replay.storage", "Use replay.storage=array")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as held:
                if not portability.lock_descriptor(_opened(folder, os.O_RDONLY, held), shared=shared, waits=False):
                    raise UsageError(
                        f"replay.storage.path: another buffer has {folder} open. Close that one, choose another "
                        "folder, or open both with shared=True."
                    )
                os.close(os.open(file := folder.absolute() / "replay.bin", os.O_RDWR | os.O_CREAT, 0o666))
                return cls(capacity, str(file), folder, held)
        except OSError as error:
            raise UsageError(f"replay.storage.path: can't use {folder}: {error.strerror}. Choose another.") from error

    @classmethod
    def at_address(cls, capacity: int, address: str, folder: Path | None) -> Self:
        try:
            with ExitStack() as held:
                return cls(capacity, address, folder, held)
        except OSError as error:
            raise UsageError(
                "A shared replay buffer can only be received on the same machine, while its sender has it open."
            ) from error

    @property
    def address(self) -> str:
        """A path by which other processes can open the file, for as long as this object lives."""
        return portability.path_to_reopen(self._descriptor, self._path)

    def __enter__(self) -> None:
        if was_forked := self._process != os.getpid():  # A forked copy shares the parent's open file, and so its lock.
            self._thread_lock, self._depth, self._process = threading.RLock(), 0, os.getpid()
            self._descriptor = _opened(self.address, os.O_RDWR, self._held)
        if not self._close.alive:
            raise UsageError("This replay buffer was closed. Build a new one on the same path to reopen it.")
        self._thread_lock.acquire()
        self._depth += 1
        if self._depth > 1:
            return
        try:
            portability.lock_descriptor(self._descriptor)
            if self._header[2] != self._revision:
                self._read_table()
                self.on_new_notes()
            if was_forked:
                self.on_fork()
            if self.is_writing[0]:  # Whoever set it no longer holds the lock, and so has died.
                self.on_torn_write()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            portability.unlock_descriptor(self._descriptor)
        self._thread_lock.release()

    def note(self, key: str, value: Any) -> None:
        super().note(key, value)
        self._write_table()

    def require(self, size: int) -> None:
        if self.folder is None:
            super().require(size)
        elif size > (free := shutil.disk_usage(self.folder).free):
            raise UsageError(
                f"replay.size: {self.capacity:,} rows need {gigabytes(size)}, but the disk of {self.folder} has "
                f"{gigabytes(free)} free. Lower it, or set replay.storage.path to a folder on a larger disk."
            )

    def close(self) -> None:
        if self._close.alive:
            portability.sync_file(self._descriptor)
            self._close()

    def _open_header(self) -> None:
        start = os.read(self._descriptor, 16)
        if not start:
            start = np.array([_MAGIC, FORMAT_VERSION]).tobytes()
            os.write(self._descriptor, start + bytes(_ARRAYS_AT - 16))
        if start[:8] != _MAGIC.to_bytes(8, "little") or os.fstat(self._descriptor).st_size < _ARRAYS_AT:
            raise UsageError(f"{self.folder}/replay.bin is damaged, or not a replay buffer. Choose another folder.")
        if (version := int.from_bytes(start[8:], "little")) > FORMAT_VERSION:
            raise UsageError(
                f"{self.folder} has format version {version}, and this rlpipe reads up to {FORMAT_VERSION}. "
                "Upgrade rlpipe."
            )
        self._metadata = mmap.mmap(self._descriptor, _ARRAYS_AT)
        self._header = memoryview(self._metadata)[:32].cast("q")
        self.is_writing = self._header[3:]

    def _read_table(self) -> None:
        self._revision = self._header[2]
        start = _TABLES_AT + self._revision % 2 * _TABLE_BYTES
        table = json.loads(self._metadata[start : self._metadata.find(b"\0", start)] or '{"notes": {}, "arrays": {}}')
        self.arrays = {
            name: self.arrays[name] if self._places.get(name) == place else self._map(*place)
            for name, place in table["arrays"].items()
        }
        self.notes, self._places = table["notes"], table["arrays"]

    def _write_table(self) -> None:
        text = json.dumps({"notes": self.notes, "arrays": self._places}).encode() + b"\0"
        if len(text) > _TABLE_BYTES:
            raise UsageError("The replay buffer has too many columns for one file. Join some of them into arrays.")
        self._revision += 1
        start = _TABLES_AT + self._revision % 2 * _TABLE_BYTES
        self._metadata[start : start + len(text)] = text
        self._header[2] = self._revision

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        offset = -(-os.fstat(self._descriptor).st_size // _ALIGNMENT) * _ALIGNMENT
        os.ftruncate(self._descriptor, offset + max(1, math.prod(shape) * dtype.itemsize))  # Sparse.
        self._places[name] = [offset, list(shape), dtype.str]
        self._write_table()
        return self._map(*self._places[name])

    def drop(self, name: str) -> None:
        del self.arrays[name], self._places[name]
        self._write_table()

    def _map(self, offset: int, shape: list[int], dtype: str) -> np.ndarray:
        size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        if offset + size > os.fstat(self._descriptor).st_size:
            raise UsageError(f"{self.folder}/replay.bin is damaged: it was cut short. Restore it, or delete it.")
        # Reading ahead would fetch a thousand rows for each one sampled.
        return np.ndarray(shape, dtype, portability.map_for_random_access(self._descriptor, size, offset))


def _opened(path: str | Path, flags: int, held: ExitStack) -> int:
    held.callback(os.close, descriptor := os.open(path, flags))
    return descriptor


def _refuse_on_windows(key: str, fix: str) -> None:
    if not portability.CAN_SHARE_FILES:
        raise UsageError(f"{key}: a memmap or shared replay buffer needs Linux or macOS. {fix}, or run under WSL.")
