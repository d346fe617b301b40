"""Saved buffers: a folder in the format of a checkpoint, with the one component `replay`."""

import os
import shutil
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.replay.rows import as_columns, column, is_record
from pipeline.replay.store import Store
from pipeline.runs.components import read_components, read_manifest, write_components

_KIND = "replay buffer"
_ROWS_AT_ONCE = 1024


def write_state(folder: str | os.PathLike[str], state: dict[str, Any]) -> None:
    path = Path(folder).expanduser().resolve()
    new, old = path.with_name(f".{path.name}.new"), _set_aside(path)
    if path.exists() and not _is_saved_buffer(path) and (path.is_file() or any(path.iterdir())):
        raise UsageError(f"{folder} exists and is not a saved replay buffer. Choose another path.")
    shutil.rmtree(new, ignore_errors=True)
    try:
        write_components(new, {"kind": _KIND}, {"replay": state}, path)
    except OSError as error:
        raise UsageError(f"Can't save the replay buffer to {folder}: {error.strerror}.") from error
    if path.exists():
        shutil.rmtree(old, ignore_errors=True)
        path.rename(old)
    new.rename(path)
    shutil.rmtree(old, ignore_errors=True)


def read_state(folder: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(folder).expanduser().resolve()
    if not path.exists() and _set_aside(path).exists():  # A save was killed between its two renames.
        path = _set_aside(path)
    if not (path / "manifest.json").is_file() or read_manifest(path).get("kind") != _KIND:
        raise UsageError(f"{folder} is not a saved replay buffer. Pass the folder that buffer.save wrote.")
    state: dict[str, Any] = read_components(path)["replay"]
    return state


def transfer(source: Store, target: Store) -> None:
    """Replace the target's rows by the source's, with their priorities."""
    slots = source.writer.live_slots()
    if len(slots) > target.capacity:
        raise UsageError(
            f"replay.size: the saved buffer has {len(slots):,} rows, and {target.capacity:,} would lose some."
        )
    if len(slots):  # Whatever would refuse these rows does so now, while the target is whole.
        first = _piece(source, slots[:1])
        if target.episodes is not None:
            _check_time_order(source, target.episodes.id_key, first)
        target.inspect(target.storage.accept(first)[0], [0])
    target.clear()
    for start in range(0, len(slots), _ROWS_AT_ONCE):
        piece = slots[start : start + _ROWS_AT_ONCE]
        rows, count = target.storage.accept(_piece(source, piece))
        target.write(rows, count, [count - 1], source.prioritized.priorities[piece] if source.prioritized else None)


def _piece(source: Store, slots: Any) -> Any:
    rows = source.storage.read(slots)
    is_uniform = source.storage.kind == "list" and source.storage.example and all(map(is_record, rows))
    return as_columns(rows) if is_uniform else rows


def _check_time_order(source: Store, id_key: str | None, rows: Any) -> None:
    if source.writer.kind == "max_value" or source.sampler.kind == "consuming":
        raise UsageError("The saved buffer has lost the order of time. Load it into one that samples single rows.")
    if id_key is not None and column(rows, id_key) is None:
        raise UsageError(
            f"replay.episodes.id_key: the saved rows have no column {id_key!r}, by which their episodes could be "
            "pieced together. If they are one env's, in order, set id_key=None."
        )


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _is_saved_buffer(path: Path) -> bool:
    try:
        return read_manifest(path).get("kind") == _KIND
    except UsageError:
        return False
