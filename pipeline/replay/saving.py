"""Saved buffers: a folder in the format of a checkpoint, with the one component `replay`."""

import os
import shutil
from pathlib import Path
from typing import Any

from pipeline.kernel.errors import UsageError
from pipeline.runs.checkpoints.state_files import read_components, read_manifest, write_components
from pipeline.system.portability import replace_path

_KIND = "replay buffer"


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
        replace_path(path, old)
    replace_path(new, path)
    shutil.rmtree(old, ignore_errors=True)


def read_state(folder: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(folder).expanduser().resolve()
    if not path.exists() and _set_aside(path).exists():  # A save was killed between its two renames.
        path = _set_aside(path)
    if not (path / "manifest.json").is_file() or read_manifest(path).get("kind") != _KIND:
        raise UsageError(f"{folder} is not a saved replay buffer. Pass the folder that buffer.save wrote.")
    state: dict[str, Any] = read_components(path)["replay"]
    return state


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _is_saved_buffer(path: Path) -> bool:
    try:
        return read_manifest(path).get("kind") == _KIND
    except UsageError:
        return False
