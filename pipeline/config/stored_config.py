"""A JSON file as the config of a new run: one that was written by hand, or an earlier run's config.json."""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config.files import read_text
from pipeline.config.json_tuples import with_tuples_restored
from pipeline.config.sizes import check_nesting
from pipeline.config.validated import Config, buffers_of
from pipeline.kernel.errors import ConfigError
from pipeline.system.relocation import Relocation

_FILE_KEYS = {"dataset", "init_from", "load", "source"}


class StoredConfig:
    """The file's content. For a run's own, `python_file` and `working_dir` say where its code was."""

    def __init__(self, path: Path) -> None:
        try:
            content = json.loads(read_text(path), object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, _RepeatedKey, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(content, dict) or not content.keys() - {"format_version"}:
            raise ConfigError(
                f'{path} holds no config, such as {{"env": {{"id": "..."}}, "policy": {{"type": "ppo"}}}}.'
            )
        check_nesting(content)
        self._is_of_a_run = content.pop("format_version", None) is not None
        self._content = with_tuples_restored(content)
        origin: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            origin = json.loads(path.with_name("origin.json").read_bytes()) if self._is_of_a_run else {}
        relocation = Relocation(origin.get("run_dir"), origin.get("working_dir"), path.parent)
        self._began_in, file = relocation.working_dir or "", origin.get("config_file")
        self.working_dir = relocation.find_working_dir()
        self.python_file = relocation.find_file(file) or (Path(file) if file else None)

    def for_a_new_run(self) -> dict[str, Any]:
        """Return the settings: a run's without its `run_dir`, and with its full-length schedules as fractions."""
        if not self._is_of_a_run:
            return self._content
        _as_fractions(self._content, self._content.get("max_env_step"))
        _point_at_files(self._content, self.working_dir)
        return self._content | {"run_dir": None}

    def move_buffers_into(self, cfg: Config) -> None:
        """Give the new run its own file for each buffer that was mapped inside the old run's directory."""
        old = Path(self._began_in, self._content.get("run_dir") or os.devnull)
        for buffer in buffers_of(cfg) if self._is_of_a_run else ():
            if (file := Path(self._began_in, buffer.storage.get("path") or "")).is_relative_to(old):
                buffer.storage.path = str(cfg.run_dir / file.relative_to(old))


class _RepeatedKey(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise _RepeatedKey(f"the key {key!r} is given twice")
    return dict(pairs)


def _point_at_files(section: object, working_dir: str) -> None:
    """Make the paths of the files that the run has read lead to those, from wherever the new run starts."""
    if isinstance(section, dict):
        for key in section.keys() & _FILE_KEYS:
            is_there = isinstance(section[key], str) and os.path.exists(file := os.path.join(working_dir, section[key]))
            if is_there and os.path.abspath(section[key]) != os.path.abspath(file):
                section[key] = file
        section = [child for key, child in section.items() if key not in ("kwargs", "custom")]
    for child in section if isinstance(section, list) else ():
        _point_at_files(child, working_dir)


def _as_fractions(section: object, max_env_step: object) -> None:
    """Let each schedule that lasted the whole run do so again."""
    if isinstance(section, dict):
        if section.keys() == {"start", "end", "type", "steps"} and section["steps"] == max_env_step:
            del section["steps"]
            section["fraction"] = 1.0
        section = list(section.values())
    for child in section if isinstance(section, list) else ():
        _as_fractions(child, max_env_step)
