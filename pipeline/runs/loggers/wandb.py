"""The Weights & Biases run of a run directory. wandb.json holds its id, and which lines it has been given."""

import hashlib
import inspect
import json
import os
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from pipeline.config.validated import Config
from pipeline.config.validation import nearest
from pipeline.kernel.errors import ConfigError, log
from pipeline.runs.json_files import as_stored, read_json, write_json
from pipeline.runs.metrics_file import LoggedLines
from pipeline.system.imports import import_extra
from pipeline.system.seeding import seeded_globals


class WandbRun:
    """Logs a run's metrics to Weights & Biases. It checks its arguments at once, and starts nothing before `open`."""

    def __init__(self, cfg: Config) -> None:
        with _own_randomness():
            self._wandb = import_extra("wandb", "wandb", "log.wandb")
        self._cfg, self._given = cfg, as_stored(cfg.log.wandb)
        known = inspect.signature(self._wandb.init).parameters
        for name in self._given:
            if name not in known:
                raise ConfigError(
                    f"log.wandb.{name}: wandb.init takes no such argument. Did you mean {nearest(name, known)!r}?"
                )

    def open(self, run_dir: Path, lines: LoggedLines) -> None:
        self._run_dir = run_dir
        stored = read_json(run_dir / "wandb.json") if (run_dir / "wandb.json").exists() else {}
        self._run = self._started(stored.get("id"))
        write_json(run_dir / "wandb.json", {"id": self._run.id})
        self._run.define_metric("*", step_metric="env_step")
        self._lines, self._digest, self._has_failed = 0, hashlib.sha256(), False
        # A server's history can't be cut, so a resumed run is silent until it has passed the last point there.
        self._silent_until = self._run.summary.get("env_step", -1) if self._run.resumed else -1
        if self._run.offline and stored.get("id") == self._run.id:
            for line in lines.between(0, stored.get("lines", 0)):
                self._count(line)
            if self._digest.hexdigest() != stored.get("sha256"):
                self._set_earlier_files_aside()
                self._lines, self._digest = 0, hashlib.sha256()
        for line in lines.between(self._lines):
            self.log(line)

    def log(self, line: Mapping[str, Any]) -> None:
        if self._has_failed:
            return
        try:
            if line["env_step"] > self._silent_until:
                self._run.log(dict(line))
            self._count(line)
        except Exception as error:  # Whatever befalls its service, the training is worth more.
            self._has_failed = True
            log.warning("Weights & Biases failed (%s). The run goes on, and `rlpipe resume` sends the rest.", error)

    def close(self, run_dir: Path | None) -> None:
        with _own_randomness(), suppress(Exception if self._has_failed else OSError):
            self._run.finish(exit_code=0 if run_dir and (run_dir / "summary.json").exists() else 1)
            if run_dir and not self._has_failed:
                given = {"id": self._run.id, "lines": self._lines, "sha256": self._digest.hexdigest()}
                write_json(run_dir / "wandb.json", given)

    def _started(self, earlier_id: str | None) -> Any:
        defaults = {"name": self._run_dir.name, "dir": str(self._run_dir), "id": earlier_id}
        variables = {"name": "WANDB_NAME", "dir": "WANDB_DIR", "id": "WANDB_RUN_ID"}
        arguments = {name: each for name, each in defaults.items() if variables[name] not in os.environ} | self._given
        if self._wandb.run is not None:  # The script's own run stays as it is.
            arguments.setdefault("reinit", "create_new")
        is_offline = (arguments.get("mode") or os.environ.get("WANDB_MODE")) in ("offline", "dryrun")
        if earlier_id is not None and not is_offline and not {"resume_from", "fork_from"} & arguments.keys():
            arguments["resume"] = "allow"
        try:
            # It would otherwise record each frame of the progress bar.
            arguments["settings"] = {"console": "off", **(arguments.get("settings") or {})}
            arguments["config"] = as_stored(self._cfg) | (arguments.get("config") or {})
            with _own_randomness():
                return self._wandb.init(**{"allow_val_change": True} | arguments)
        except (self._wandb.Error, ValueError, TypeError) as error:
            raise ConfigError(
                f"log.wandb: Weights & Biases did not start: {error}\nMend that, or set log.wandb={{mode: offline}} "
                f"or log.wandb=None, and resume {self._run_dir}."
            ) from error

    def _count(self, line: Mapping[str, Any]) -> None:
        self._lines += 1
        self._digest.update(json.dumps(line).encode())

    def _set_earlier_files_aside(self) -> None:
        """Rename earlier attempts' offline files, whose lines no longer match, so that `wandb sync` skips them."""
        own = Path(self._run.settings.sync_file)
        for file in own.parents[1].glob(f"offline-run-*/{own.name}"):
            if file != own:
                file.rename(file.with_suffix(".superseded"))


def _own_randomness() -> AbstractContextManager[None]:
    """Keep what wandb draws from the global generators from changing the run's random streams."""
    return seeded_globals(secrets.randbits(31))
