"""Opens a run directory for loading: finds the user's code where training did, under the rule for stored names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

import gymnasium as gym

from pipeline.config.files import config_in
from pipeline.config.validated import Config
from pipeline.envs.factory import make_env_manager
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.runs.directory import check_is_run
from pipeline.runs.json_files import read_json
from pipeline.runs.origin import Origin
from pipeline.system.imports import make_importable
from pipeline.system.object_names import CONFIG_FILE, scope_of
from pipeline.system.trust import IsTyped, StoredNames, stored_names

T = TypeVar("T")


class StoredRun:
    """A run directory at `path`, with its stored `config`. It is valid inside the block of `opened_run`."""

    def __init__(self, path: Path, names: StoredNames) -> None:
        self.path, self._names, self._origin = path, names, Origin.read(path)
        self._config_file, self._has_run_config_file = self._find_config_file(), False
        names.run_config_file = self._run_config_file
        make_importable(os.getcwd())
        for folder in self._code_folders():
            if os.path.isdir(folder) and names.may_search_stored(folder):
                make_importable(folder)
        self.config = self.with_local_names(read_json(path / "config.json"))

    def with_local_names(self, stored: T) -> T:
        """Rename the config file's objects as this process knows them, since it may have run a file of that name."""
        if isinstance(stored, dict):
            return cast(T, {key: self.with_local_names(child) for key, child in stored.items()})
        if isinstance(stored, list):
            return cast(T, [self.with_local_names(child) for child in stored])
        if isinstance(stored, str) and stored.startswith(CONFIG_FILE) and self._config_file is not None:
            scope = scope_of(self._config_file)
            return cast(T, re.sub(rf"^{CONFIG_FILE}\.{scope.split('.')[1]}(\.\d+)?:", f"{scope}:", stored))
        return stored

    def register_env(self, cfg: Config) -> None:
        """Run the config file, if Gymnasium does not know `env.id` and that names no module."""
        if ":" in cfg.env.id or cfg.env.id in gym.registry or self._config_file is None:
            return
        try:
            self._run_config_file(f"env.id: {cfg.env.id!r}")
        except UsageError as problem:
            self._names.refusal = None
            try:
                make_env_manager(cfg, evaluation=True)  # An Atari id, for one, is found without the file.
            except ConfigError:
                raise problem from None

    def _run_config_file(self, needed: str) -> None:
        if self._has_run_config_file or self._origin.config_file is None:
            return
        if (file := self._config_file) is None:
            raise ConfigError(
                f"{needed} needs the run's config file {self._origin.config_file}, which is gone. "
                "Load the run from the folder that has it."
            )
        self._names.check_stored_file(file, what := f"{needed} needs the run's config file {file}, which")
        if not self._names.trust and not re.search(rb"\bconfig\b", file.read_bytes().replace(b"\0", b"")):
            self._names.refuse(f"{what} does not define a config")  # It may be any script of the user's.
        self._has_run_config_file = True
        config_in(file)

    def _find_config_file(self) -> Path | None:
        if self._origin.config_file is None:
            return None
        file = Path(str(self._origin.config_file))
        places = self._moved_along(file), file, Path.cwd() / file.name, self.path.absolute() / file.name
        return next((each for each in places if os.path.isfile(each)), None)

    def _code_folders(self) -> list[Path]:
        origin = self._origin
        folders = [self._config_file.parent] if self._config_file else []
        if origin.script:  # Python searches the script's folder, or with `-m`, that of its topmost package.
            folders += Path(str(origin.script)).parents[str(origin.module or "").count(".") :][:1]
        if origin.working_dir:
            folders.append(Path(str(origin.working_dir)))
        return [*map(self._moved_along, folders), *folders, self.path.absolute()]

    def _moved_along(self, place: Path) -> Path:
        """Return where a place is now, if it was inside the run directory, which may have been moved or copied."""
        began_in = str(self._origin.run_dir)
        return self.path.absolute() / place.relative_to(began_in) if place.is_relative_to(began_in) else place


@contextmanager
def opened_run(
    run_dir: str | os.PathLike[str], *, trust: bool = False, is_typed: IsTyped | None = None
) -> Iterator[StoredRun]:
    """Yield the run. In the block, every name counts as stored in it, unless the user has typed it."""
    path = check_is_run(run_dir)
    with stored_names(path, trust=trust, is_typed=is_typed) as names:
        yield StoredRun(path, names)
