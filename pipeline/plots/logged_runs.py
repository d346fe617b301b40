"""Finds runs, and reads what they have logged so far."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.validation import with_defaults
from pipeline.kernel.errors import UsageError, log
from pipeline.plots.series import BoundedSeries
from pipeline.runs.json_files import read_json
from pipeline.system.trust import stored_names

_LONGEST_LINE, _MOST_NAMES = 1 << 23, 10_000


@dataclass
class LoggedRun:
    """A run directory with its config, and the series of some metrics in its `metrics.jsonl`."""

    path: Path
    config: dict[str, Any]
    kept: dict[str, BoundedSeries]
    line_count: int = 0
    names: set[str] = field(default_factory=set)  # Of the metrics that have a finite value, kept or not.

    def add(self, line: dict[str, Any]) -> None:
        self.line_count += 1
        if len(self.names) < _MOST_NAMES:
            self.names.update(name for name in line.keys() - self.names if _is_number(line[name]))
        for metric, series in self.kept.items():
            if _is_number(line.get(metric)):
                self.names.add(metric)
                series.add(line["env_step"], line[metric])

    def series(self, metric: str) -> np.ndarray:
        """Return a kept metric's finite values as [points, 2]: each env step, in order, and the value there."""
        return self.kept[metric].points()


def read_runs(folders: Iterable[str | os.PathLike[str]], metrics: Collection[str] = ()) -> list[LoggedRun]:
    """Read these run directories, and those at any depth in these folders, each once. Keep the series of `metrics`."""
    found: dict[Path, Path] = {}
    for folder in (Path(each).expanduser() for each in folders):
        runs = list(_runs_in(folder)) or ([folder] if os.path.isfile(folder / "config.json") else [])
        if not runs:
            problem = "is not a run directory, and holds none" if os.path.exists(folder) else "does not exist"
            raise UsageError(f"{folder} {problem}. Pass the folder that a run wrote, with its config.json.")
        found |= {run.resolve(): run for run in runs}
    logged = [LoggedRun(path, _config(path), {each: BoundedSeries() for each in metrics}) for path in found.values()]
    for run in logged:
        for line in _lines(run.path / "metrics.jsonl"):
            run.add(line)
    return logged


def _runs_in(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        is_new, is_run = os.path.realpath(parent) not in seen, {"config.json", "metrics.jsonl"} <= set(files)
        seen.add(os.path.realpath(parent))
        children[:] = sorted(each for each in children if each[0] != ".") if is_new and not is_run else []
        if is_run:
            yield Path(parent)


def _config(run: Path) -> dict[str, Any]:
    stored = read_json(run / "config.json")
    # A script with a policy of its own may store any config, or none. One that names a class is taken as it is.
    with suppress(ValueError, LookupError), stored_names(run, may_import=False):
        return with_defaults(stored)
    return stored


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    damaged = 0
    try:
        with suppress(FileNotFoundError), path.open("rb") as file:
            while text := file.readline(_LONGEST_LINE):
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    line = None
                if isinstance(line, dict) and _is_number(line.get("env_step")):
                    yield line
                elif text.strip() and text.endswith(b"\n"):  # The last may be in the middle of being written.
                    damaged += 1
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Leave that run out.") from error
    if damaged:
        log.warning("%s: left out %d damaged lines.", path, damaged)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max
