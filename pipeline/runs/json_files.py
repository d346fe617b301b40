"""Reads and writes the versioned JSON files of a run."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.json_tuples import with_tuples_listed, with_tuples_restored
from pipeline.kernel.errors import UsageError
from pipeline.system.portability import replace_path, sync_file

FORMAT_VERSION = 1


class DamagedError(UsageError):
    """A stored file that is missing, cut short or altered."""


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one step, so that a reader sees either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    text = json.dumps({"format_version": FORMAT_VERSION, **with_tuples_listed(content)}, indent=2, default=_plain)
    try:
        write_durably(partial, text.encode() + b"\n")
        replace_path(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def as_read_back(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `read_json` would give for this content, in which tuples are tuples again."""
    return with_tuples_restored(as_stored(with_tuples_listed(content)))


def as_stored(content: Any) -> Any:
    """Return this content as plain JSON has it."""
    return json.loads(json.dumps(content, default=_plain))


def _plain(value: Any) -> Any:
    """Convert a value that JSON lacks, which a user has put into a config after loading it."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        sync_file(file.fileno())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (OSError, ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is missing or damaged ({type(error).__name__}: {error}).") from error
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this rlpipe reads up to {FORMAT_VERSION}. Upgrade rlpipe."
        )
    return with_tuples_restored(content)


def finite_or_none(value: float) -> float | None:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return value if math.isfinite(value) else None
