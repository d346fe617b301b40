"""The directory that one run writes to."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.context import LearningContext
from pipeline.errors import ConfigError
from pipeline.runs.files import finite_or_none, write_json
from pipeline.task import current_task

_RUN_FILES = ("config.json", "metrics.jsonl", "summary.json", "checkpoints")


class RunDirectory:
    """Claims `path` for a new run. Refuses one that another run has used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._has_config = False
        taken = ConfigError(
            f"run_dir: {path} already holds a run. Choose another run_dir, or leave it out for a new one."
        )
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any((path / name).exists() for name in _RUN_FILES):
                raise taken
            (path / "metrics.jsonl").touch(exist_ok=False)  # Of two runs that start at once, one fails here.
        except OSError as error:
            if isinstance(error, FileExistsError) and path.is_dir():
                raise taken from None
            raise ConfigError(f"run_dir: can't write to {path}: {error.strerror}. Choose another run_dir.") from error
        self.checkpoints.mkdir()
        write_json(path / "config.json", {})

    def record_config(self, cfg: Mapping[str, Any]) -> None:
        if not self._has_config:
            write_json(self.path / "config.json", dict(cfg))
            self._has_config = True

    def log(self, record: Mapping[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def write_summary(self, ctx: LearningContext) -> None:
        write_json(self.path / "summary.json", summary_of(ctx))


def counters_of(ctx: LearningContext) -> dict[str, int]:
    return {"env_step": int(ctx.env_step), "env_episode": int(ctx.env_episode), "train_iter": int(ctx.train_iter)}


def summary_of(ctx: LearningContext) -> dict[str, Any]:
    return {**counters_of(ctx), "eval_value": finite_or_none(ctx.last_eval_value), "train_seconds": ctx.clock.seconds}


class OpenRuns(dict[Path, RunDirectory]):
    """The run directories that one task has claimed, which its middleware share."""


def open_run(path: str | os.PathLike[str], cfg: Mapping[str, Any] | None) -> RunDirectory:
    runs = current_task().shared(OpenRuns)
    resolved = Path(path).expanduser().resolve()
    if resolved not in runs:
        runs[resolved] = RunDirectory(resolved)
    if cfg is not None:
        runs[resolved].record_config(cfg)
    return runs[resolved]
