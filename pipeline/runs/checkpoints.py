"""A checkpoint is a folder with a JSON manifest of named components, and a safetensors file for each."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.runs.components import read_components, write_components

_NAME = re.compile(r"(\d+)_step_\d+")


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("*") if _NAME.fullmatch(path.name)), key=_serial_number)


def save_checkpoint(folder: Path, env_step: int, components: Mapping[str, Any]) -> Path:
    """Write under a temporary name and then rename, so that a kill leaves no half checkpoint."""
    earlier = list_checkpoints(folder)
    path = folder / f"{max(map(_serial_number, earlier), default=0) + 1:06d}_step_{env_step}"
    write_components(path, {"env_step": env_step}, components, earlier[-1] if earlier else None)
    return path


def prune_checkpoints(folder: Path, keep: int) -> None:
    for path in list_checkpoints(folder)[:-keep]:
        shutil.rmtree(path)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Each component's state dict, by name."""
    return read_components(path)


def _serial_number(path: Path) -> int:
    return int(path.name.partition("_")[0])
