"""Reads and writes the versioned JSON files of a run."""

import json
import math
import os
from pathlib import Path
from typing import Any

from pipeline.kernel.errors import UsageError

FORMAT_VERSION = 1


class DamagedError(UsageError):
    """A stored file that is missing, cut short or altered."""


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one step, so that a reader sees either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    write_durably(
        partial, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, default=_plain).encode() + b"\n"
    )
    partial.replace(path)


def as_stored(content: Any) -> Any:
    """Return what this content would be after it is written as JSON and read back."""
    return json.loads(json.dumps(content, default=_plain))


def _plain(value: Any) -> Any:
    """Convert a value that JSON lacks, which a user has put into a config after loading it."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the folder's entries survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise DamagedError(f"{path} is missing or damaged ({type(error).__name__}: {error}).") from error
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this rlpipe reads up to {FORMAT_VERSION}. Upgrade rlpipe."
        )
    return content


def finite_or_none(value: float) -> float | None:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return value if math.isfinite(value) else None
