"""The numbered checkpoints in a folder."""

import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.kernel.errors import log
from pipeline.runs.checkpoints.state_files import read_components, write_components
from pipeline.runs.json_files import DamagedError
from pipeline.system.portability import replace_path

_NAME = re.compile(r"(\d+)_step_\d+")


class Checkpoint(NamedTuple):
    path: Path
    components: dict[str, Any]


def list_checkpoints(folder: Path) -> list[Path]:
    """List the checkpoints in a folder, oldest first."""
    return sorted((path for path in folder.glob("*") if _NAME.fullmatch(path.name)), key=_serial_number)


def save_checkpoint(folder: Path, env_step: int, components: Mapping[str, Any]) -> Path:
    """Write under a temporary name and then rename, so that a kill leaves no half checkpoint."""
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
    earlier = list_checkpoints(folder)
    path = folder / f"{max(map(_serial_number, earlier), default=0) + 1:06d}_step_{env_step}"
    # Neighbours share no files, so one damaged file never takes both a checkpoint and its fallback.
    write_components(path, {"env_step": env_step}, components, earlier[-2] if len(earlier) > 1 else None)
    return path


def prune_checkpoints(folder: Path, keep: int) -> None:
    for path in list_checkpoints(folder)[:-keep]:
        with suppress(PermissionError):  # Windows keeps one that is being read, so that waits for the next save.
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.partial")))  # A kill leaves no half one.


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return the state dict of each of a checkpoint's components, by name."""
    return read_components(path)


def newest_whole(folder: Path, names: Collection[str] | None = None) -> Checkpoint | None:
    """Read the newest undamaged checkpoint, or only the components with these `names`.

    Warns of each damaged checkpoint that it passes over, and returns None if the folder has none at all.
    """
    problems = []
    for path in reversed(list_checkpoints(folder)):
        try:
            checkpoint = Checkpoint(path, read_components(path, names))
        except DamagedError as error:
            problems.append(str(error))
            continue
        for problem in problems:
            log.warning("%s Using the checkpoint before it, %s.", problem, path.name)
        return checkpoint
    if problems:
        raise DamagedError("\n".join([*problems, f"No checkpoint in {folder} is whole. Restore one from a backup."]))
    return None


def set_aside_after(folder: Path, whole: Path) -> None:
    """Rename the later, damaged checkpoints, so that they take no whole one's place among those that are kept."""
    for path in list_checkpoints(folder):
        if _serial_number(path) > _serial_number(whole):
            shutil.rmtree(aside := path.with_name(f"{path.name}.damaged"), ignore_errors=True)
            replace_path(path, aside)


def _serial_number(path: Path) -> int:
    return int(path.name.partition("_")[0])
