"""A checkpoint is a folder with a JSON manifest of named components, and a safetensors file for each."""

import hashlib
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pipeline.errors import UsageError
from pipeline.runs.encoding import decode, encode
from pipeline.runs.files import read_json, write_durably, write_json

_NAME = re.compile(r"(\d+)_step_\d+")


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("*") if _NAME.fullmatch(path.name)), key=_serial_number)


def save_checkpoint(folder: Path, env_step: int, components: Mapping[str, Any]) -> Path:
    """Write under a temporary name and then rename, so that a kill leaves no half checkpoint."""
    number = max(map(_serial_number, list_checkpoints(folder)), default=0) + 1
    path = folder / f"{number:06d}_step_{env_step}"
    partial = folder / f".{path.name}.partial"
    partial.mkdir(parents=True, exist_ok=True)
    try:
        entries = {name: _write_component(partial, name, state) for name, state in components.items()}
        write_json(partial / "manifest.json", {"env_step": env_step, "components": entries})
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return path


def prune_checkpoints(folder: Path, keep: int) -> None:
    for path in list_checkpoints(folder)[:-keep]:
        shutil.rmtree(path)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Each component's state dict, by name."""
    components = read_json(path / "manifest.json")["components"]
    return {name: decode(entry["state"], _read_tensors(path, entry)) for name, entry in components.items()}


def _serial_number(path: Path) -> int:
    return int(path.name.partition("_")[0])


def _write_component(folder: Path, name: str, state: Any) -> dict[str, Any]:
    tensors: dict[str, torch.Tensor] = {}
    entry = {"state": encode(state, tensors)}
    if tensors:
        content = safetensors.torch.save(tensors)
        entry |= {"file": f"{name}.safetensors", "sha256": hashlib.sha256(content).hexdigest()}
        write_durably(folder / entry["file"], content)
    return entry


def _read_tensors(folder: Path, entry: dict[str, Any]) -> dict[str, torch.Tensor]:
    if "file" not in entry:
        return {}
    path = folder / Path(entry["file"]).name
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != entry["sha256"]:
        raise UsageError(f"{path} is missing or damaged. Move {folder} away to use the checkpoint before it.")
    return safetensors.torch.load(content)
