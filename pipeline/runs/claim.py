"""How a process knows a run directory as its own, while others may move, delete or reuse it."""

import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from pipeline.kernel.errors import ConfigError, TrainingError, UsageError, log
from pipeline.runs.origin import Origin
from pipeline.system.portability import try_lock

_SECONDS_FOR_THE_LOCK = 1.0  # What a killed run forked holds it for a moment longer.


class Claim:
    """Holds the directory's metrics.jsonl open and locked. The system drops the lock however the process ends.

    Attributes:
        path: Where the directory is, as of the last `confirm`.
        token: The `writer` of origin.json, by which the directory is still known if metrics.jsonl is replaced.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.token = path, secrets.token_hex(8)
        self.metrics = self._locked_metrics()
        self._can_tell_files_apart = self._holds_metrics_of(path)  # Some network file systems have no stable inodes.

    def confirm(self) -> None:
        """Make sure that `path` is this run's directory, and follow it if it has moved. Call it before any write."""
        if self._holds_metrics_of(self.path):
            return
        if self._is_writer_of(self.path):
            if self._can_tell_files_apart:
                self._put_metrics_back()
            return
        for file in psutil.Process().open_files():
            if self._holds_metrics_of(folder := Path(file.path).parent) and self._is_writer_of(folder):
                log.warning("%s has been moved to %s. The run goes on there.", self.path, folder)
                self.path = folder
                return
        is_taken = (self.path / "config.json").exists()
        raise TrainingError(
            f"{self.path} was deleted during the run{', and now holds another run' * is_taken}. "
            "This run has stopped, and has written nothing there since. Give each run a run_dir of its own."
        )

    def _holds_metrics_of(self, folder: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.metrics.fileno()), os.stat(folder / "metrics.jsonl"))
        return False

    def _is_writer_of(self, folder: Path) -> bool:
        with suppress(UsageError):
            return Origin.read(folder).writer == self.token
        return False

    def _put_metrics_back(self) -> None:
        """Restore a metrics.jsonl that was deleted, or saved by an editor. Checkpoints refer to its bytes."""
        with self.metrics as own:
            self.metrics, aside = self._locked_metrics(), self.path / "metrics.replaced.jsonl"
            if has_content := self.metrics.seek(0, os.SEEK_END):
                shutil.copyfile(self.path / "metrics.jsonl", aside)
            self.metrics.truncate(own.seek(0))
            shutil.copyfileobj(own, self.metrics)
        kept = f" What had taken its place is in {aside.name}." if has_content else ""
        log.warning("%s has been written again, since the run needs it.%s", self.path / "metrics.jsonl", kept)

    def _locked_metrics(self) -> BinaryIO:
        file = (self.path / "metrics.jsonl").open("a+b", buffering=0)
        deadline = time.monotonic() + _SECONDS_FOR_THE_LOCK
        try:
            while not try_lock(file):
                if time.monotonic() > deadline:
                    file.close()
                    raise ConfigError(f"run_dir: another process is writing to {self.path}. Stop it first.")
                time.sleep(0.05)
        except OSError as error:
            log.warning("%s can't be locked (%s). Let no other process write to it.", self.path, error)
        return file
