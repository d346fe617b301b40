"""A folder of named state dicts: a JSON manifest, and checksummed safetensors files."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from pipeline.runs.checkpoints.encoding import decode, encode
from pipeline.runs.json_files import DamagedError, read_json, write_durably, write_json
from pipeline.system.portability import replace_path, sync_folder

# An array of this size gets a file to itself, named by its content. So it is saved without a copy
# of all the others in memory, and once for all the checkpoints in which it is the same.
LARGE_BYTES = 1 << 20


def write_components(
    path: Path, header: Mapping[str, Any], components: Mapping[str, Any], earlier: Path | None = None
) -> None:
    """Write the folder `path`, whole or not at all. It shares unchanged large arrays with the folder `earlier`."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        entries = {name: _write_component(partial, name, state, earlier) for name, state in components.items()}
        manifest = {**header, "components": entries}
        write_json(partial / "manifest.json", {**manifest, "sha256": _digest_of(manifest)})
        sync_folder(partial)
        replace_path(partial, path)
        sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path / "manifest.json")
    digest = manifest.pop("sha256", None)
    if "components" not in manifest or digest not in (None, _digest_of(manifest)):
        raise DamagedError(f"{path / 'manifest.json'} is damaged: it does not match its checksum.")
    return manifest


def read_components(path: Path, names: Collection[str] | None = None) -> dict[str, Any]:
    """Return the state dicts of all components, or of those with these `names`. Large arrays are mapped."""
    entries = {name: entry for name, entry in read_manifest(path)["components"].items() if not names or name in names}
    with torch.device("cpu"):  # safetensors would use the program's default device.
        return {name: decode(entry["state"], _read_tensors(path, entry)) for name, entry in entries.items()}


def _digest_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _write_component(folder: Path, name: str, state: Any, earlier: Path | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    entry = {"state": encode(state, found)}
    small, large = {}, {}
    for key, value in found.items():
        if isinstance(value, np.ndarray) and value.nbytes >= LARGE_BYTES:
            large[key] = _write_large(folder, value, earlier)
        elif isinstance(value, np.ndarray):
            small[key] = torch.from_numpy(value.copy())
        else:  # A copy, because safetensors refuses tensors that share memory.
            small[key] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if small:
        content = safetensors.torch.save(small)
        entry |= {"file": f"{name}.safetensors", "sha256": hashlib.sha256(content).hexdigest()}
        write_durably(folder / entry["file"], content)
    return entry | ({"large": large} if large else {})


def _write_large(folder: Path, array: np.ndarray, earlier: Path | None) -> str:
    content = safetensors.torch.save({"array": torch.from_numpy(np.require(array, requirements=["C", "W"]))})
    digest = hashlib.sha256(content).hexdigest()
    path = folder / f"{digest}.safetensors"
    if earlier is not None and not path.exists():
        with suppress(OSError):  # It has no such file, or the file system has no hard links.
            if (earlier / path.name).read_bytes() == content:  # Damage must not be handed down.
                os.link(earlier / path.name, path)
    if not path.exists():
        write_durably(path, content)
    return digest


def _read_tensors(folder: Path, entry: dict[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {}
    if "file" in entry:
        tensors = safetensors.torch.load(_verified(folder / Path(entry["file"]).name, entry["sha256"]).read_bytes())
    for key, digest in entry.get("large", {}).items():
        path = _verified(folder / Path(f"{digest}.safetensors").name, digest)
        tensors[key] = safetensors.torch.load_file(path)["array"]
    return tensors


def _verified(path: Path, digest: str) -> Path:
    with suppress(OSError), path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == digest:
            return path
    raise DamagedError(f"{path} is missing or damaged.")
