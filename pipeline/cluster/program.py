"""The script or recipe that every node runs, with the configs that node 0 loaded."""

import copy
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from easydict import EasyDict

from pipeline.config.launcher import launcher
from pipeline.config.loading import checked, run_for_its_effects
from pipeline.config.overrides import apply_overrides
from pipeline.data.trees import leaves
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_object, make_importable, run_script

_PER_COLLECTOR = ("env.", "device", "threads", "fused", "custom.", "policy.collect.", "policy.eps")
_MOST_CODE_BYTES = 50 << 20


@dataclass(frozen=True)
class Program:
    """A `script`, or else the recipe of `config`."""

    config: dict[str, Any] | None = None
    config_file: str | None = None
    script: str | None = None
    module: str | None = None
    arguments: Sequence[str] = ()
    # Filled in for a node:
    loaded: dict[int, dict[str, Any]] = field(default_factory=dict)
    working_dir: str = ""
    code: dict[str, bytes] = field(default_factory=dict)
    has_own_batch_size: bool = False

    def for_node(self, own: Mapping[str, Any], *, with_code: bool) -> Self:
        overrides = dict(leaves(_plain(own)))
        loaded = {each.number: _with(each.config, overrides) for each in launcher.loaded} if self.script else {}
        files = [each for each in (self.script, self.config_file, *(each.file for each in launcher.loaded)) if each]
        return replace(
            self,
            config=self.config and _with(self.config, overrides),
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
            if self.script is not None:
                launcher.replacements = {launcher.calls + number: each for number, each in self.loaded.items()}
                run_script(here(self.script), self.module, self.arguments)
            else:
                if self.config_file is not None:
                    run_for_its_effects(here(self.config_file))
                import_object("pipeline.training:train", "launch")(EasyDict(self.config))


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
