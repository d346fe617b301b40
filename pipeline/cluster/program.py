"""The script or recipe that every node runs, with the configs that node 0 loaded."""

import copy
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pipeline.config.loading import checked
from pipeline.config.overrides import apply_overrides
from pipeline.config.validated import Config
from pipeline.data.trees import leaves
from pipeline.kernel.errors import ConfigError
from pipeline.kernel.invocation import current_invocation
from pipeline.runs.entry_point import EntryPoint, ScriptEntry
from pipeline.system.imports import make_importable
from pipeline.training import run_entry_point

_PER_COLLECTOR = ("env.", "device", "threads", "fused", "custom.", "policy.collect.", "policy.eps")
_MOST_CODE_BYTES = 50 << 20


@dataclass(frozen=True)
class Program:
    entry: EntryPoint
    # Filled in for a node:
    loaded: dict[int, dict[str, Any]] = field(default_factory=dict)
    working_dir: str = ""
    code: dict[str, bytes] = field(default_factory=dict)
    has_own_batch_size: bool = False

    def for_node(self, own: Mapping[str, Any], *, with_code: bool) -> Self:
        overrides = dict(leaves(_plain(own)))
        loads, entry, loaded = current_invocation().config_loads, self.entry, {}
        own_file: str | None
        if isinstance(entry, ScriptEntry):
            own_file, loaded = entry.script, {each.number: _with(each.values, overrides) for each in loads}
        else:
            own_file, entry = entry.config_file, entry._replace(config=Config(_with(entry.config, overrides)))
        files = [each for each in (own_file, *(each.file for each in loads)) if each]
        return replace(
            self,
            entry=entry,
            loaded=loaded,
            working_dir=os.getcwd(),
            code=_code_in([Path.cwd(), *(Path(file).parent for file in files)]) if with_code else {},
            has_own_batch_size=any(key.endswith(("n_sample", "n_episode")) for key in overrides),
        )

    def run(self) -> None:
        with tempfile.TemporaryDirectory(prefix="rlpipe-code-") as folder:
            for name, content in self.code.items():
                (path := Path(folder, name.lstrip("/"))).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

            def here(name: str) -> Path:
                shipped = Path(folder, name.lstrip("/"))
                return Path(name) if Path(name).exists() or not shipped.exists() else shipped

            if here(self.working_dir).is_dir():
                os.chdir(here(self.working_dir))
            make_importable(os.getcwd())
            if isinstance(entry := self.entry, ScriptEntry):
                run_entry_point(entry._replace(script=str(here(entry.script))))
            else:
                run_entry_point(entry._replace(config_file=entry.config_file and str(here(entry.config_file))))


def _with(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    edited = _plain(config)
    if foreign := [key for key in overrides if not key.startswith(_PER_COLLECTOR)]:
        raise ConfigError(f"{foreign[0]} can't differ between nodes. These can: {_PER_COLLECTOR}.")
    if overrides:
        apply_overrides(edited, overrides)
        edited = _plain(checked(edited))
    return dict(edited)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(child) for name, child in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else copy.deepcopy(value)


def _code_in(folders: Sequence[Path]) -> dict[str, bytes]:
    """The .py files in these folders, and in the packages under them."""
    code: dict[str, bytes] = {}
    for path in (
        path for folder in set(folders) if not folder.is_relative_to(sys.prefix) for path in _modules(folder, 0)
    ):
        code[str(path)] = path.read_bytes()
        if sum(map(len, code.values())) > _MOST_CODE_BYTES:
            raise ConfigError(f"The code under {path.parent} is too large to ship. Launch from your project's folder.")
    return code


def _modules(folder: Path, depth: int) -> Iterator[Path]:
    modules = [path for path in folder.glob("*.py") if path.is_file()]
    yield from modules
    if depth == 0 or modules:
        for child in folder.iterdir():
            if child.is_dir() and child.name.isidentifier() and not child.is_symlink() and os.access(child, os.R_OK):
                yield from _modules(child, depth + 1)
