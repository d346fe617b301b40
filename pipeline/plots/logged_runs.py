"""Finds runs, and reads what they have logged so far."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.validation import with_defaults
from pipeline.kernel.errors import UsageError, log
from pipeline.runs.json_files import read_json
from pipeline.system.trust import stored_names


@dataclass
class LoggedRun:
    """A run directory with its config, and the lines of its `metrics.jsonl`."""

    path: Path
    config: dict[str, Any]
    lines: list[dict[str, Any]]

    def names(self) -> set[str]:
        return {name for line in self.lines for name, value in line.items() if _is_number(value)}

    def series(self, metric: str) -> np.ndarray:
        """Return the metric's finite values as [points, 2]: each env step, in order, and the value there."""
        values = {line["env_step"]: line[metric] for line in self.lines if _is_number(line.get(metric))}
        return np.array(sorted(values.items()), float).reshape(-1, 2)


def read_runs(folders: Iterable[str | os.PathLike[str]]) -> list[LoggedRun]:
    """Read these run directories, and those at any depth in these folders, each once."""
    found: dict[Path, Path] = {}
    for folder in (Path(each).expanduser() for each in folders):
        runs = list(_runs_in(folder)) or ([folder] if os.path.isfile(folder / "config.json") else [])
        if not runs:
            problem = "is not a run directory, and holds none" if os.path.exists(folder) else "does not exist"
            raise UsageError(f"{folder} {problem}. Pass the folder that a run wrote, with its config.json.")
        found |= {run.resolve(): run for run in runs}
    return [LoggedRun(path, _config(path), _lines(path / "metrics.jsonl")) for path in found.values()]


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


def _lines(path: Path) -> list[dict[str, Any]]:
    try:
        texts = path.read_bytes().split(b"\n") if path.exists() else []
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Leave that run out.") from error
    lines, damaged = [], 0
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
        except ValueError:
            line = None
        if isinstance(line, dict) and _is_number(line.get("env_step")):
            lines.append(line)
        elif text.strip() and number < len(texts):  # The last may be in the middle of being written.
            damaged += 1
    if damaged:
        log.warning("%s: left out %d damaged lines.", path, damaged)
    return lines


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
