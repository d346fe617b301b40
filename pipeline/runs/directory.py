"""The directory that one run writes to."""

import fcntl
import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from pipeline.kernel.context import LearningContext
from pipeline.kernel.errors import ConfigError, TrainingError, UsageError, log
from pipeline.kernel.invocation import ResumeRequest, current_invocation
from pipeline.kernel.task import current_task
from pipeline.runs.json_files import finite_or_none, write_json
from pipeline.runs.loggers.tensorboard import trim_events
from pipeline.runs.origin import Origin
from pipeline.system.interactive import is_interactive

_SECONDS_FOR_THE_LOCK = 1.0  # What a killed run forked holds it for a moment longer.


class Logger(Protocol):
    """A logger, such as TensorBoard, that is given the same lines as metrics.jsonl."""

    def open(self, run_dir: Path, lines: Sequence[Mapping[str, Any]]) -> None:
        """Make the logger hold exactly these lines, which are all that the run has logged so far."""

    def log(self, line: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


class RunDirectory:
    """Claims `path` until `close`: for a new run, or with a `request`, to resume the one that it holds."""

    def __init__(self, path: Path, cfg: Mapping[str, Any] | None, request: ResumeRequest | None = None) -> None:
        self.path, self.request = path, request
        self.checkpoints, self.best, self.start = path / "checkpoints", path / "best", path / "start"
        self.cfg = cfg
        self._loggers: dict[type, Logger] = {}
        self._open_loggers = ExitStack()
        if request is not None:
            request.before_opening()
        try:
            path.mkdir(parents=True, exist_ok=True)
            if request is None:
                self._refuse_if_used()
            self._metrics = (path / "metrics.jsonl").open("ab", buffering=0)
        except OSError as error:
            raise ConfigError(f"run_dir: can't write to {path}: {error.strerror}. Choose another run_dir.") from error
        try:
            self._lock()
            if request is None:
                self._refuse_if_used()  # By one that started at the same moment.
                with self.writing():
                    self.checkpoints.mkdir(exist_ok=True)
                    Origin.of_this_process(path, cfg).write(path)
                    write_json(path / "config.json", dict(cfg or {}))  # Last: from here on, it can be resumed.
        except BaseException:
            self.close()
            raise

    def record_config(self, cfg: Mapping[str, Any]) -> None:
        if self.cfg is None:
            self.cfg = cfg
            if self.request is None:
                write_json(self.path / "config.json", dict(cfg))

    def rewind(self, metrics_bytes: int | None, env_step: int) -> None:
        """Drop what was logged after the checkpoint that the run goes on from, and record the present config."""
        assert self.request is not None
        kept = count = 0
        with (self.path / "metrics.jsonl").open("rb") as lines:
            for line in lines:
                is_later = _step_of(line) > env_step if metrics_bytes is None else kept + len(line) > metrics_bytes
                if is_later or not line.endswith(b"\n"):
                    break
                kept, count = kept + len(line), count + 1
        with self.writing():
            self._metrics.truncate(kept)
            trim_events(self.path, count)  # Also while log.tensorboard is off.
            (self.path / "summary.json").unlink(missing_ok=True)
            if self.request.script_config is not None:
                replace(Origin.read(self.path), config=self.request.script_config).write(self.path)
            if self.cfg is not None:
                write_json(self.path / "config.json", dict(self.cfg))
        self.request = None
        for logger in self._loggers.values():
            self._open(logger)

    def add_logger(self, logger: Logger) -> None:
        """Add a logger, unless one of its class is there. In a run that is resuming, it is opened by `rewind`."""
        if type(logger) not in self._loggers:
            if self.request is None:
                self._open(logger)
            self._loggers[type(logger)] = logger

    def log(self, record: Mapping[str, Any]) -> None:
        if self.request is not None:
            raise ConfigError("Resuming takes a CkptSaver, which this task lacks or hides. Pass one to task.use.")
        line = json.dumps(record).encode() + b"\n"
        with self.writing():
            while line:
                line = line[self._metrics.write(line) :]
            for logger in self._loggers.values():
                logger.log(record)

    def sync_metrics(self) -> int:
        """Flush metrics.jsonl to the disk, and return its length in bytes."""
        os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def write_summary(self, ctx: LearningContext) -> None:
        with self.writing():
            write_json(self.path / "summary.json", summary_of(ctx))

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Can't write to {self.path}: {error.strerror}. Its earlier checkpoints are whole. "
                f"Once there is room, go on with: {self.resume_command}"
            ) from error

    @property
    def resume_command(self) -> str:
        if current_invocation().is_agent and is_interactive():
            return "agent.train(steps)"
        origin = Origin.read(self.path)
        if not origin.by_recipe and (origin.script is None or origin.earlier_runs):
            return f"pipeline.resume({str(self.path)!r}), before task.run in the code that started it"
        return f"rlpipe resume {shlex.quote(str(self.path))}"

    def close(self) -> None:
        # What a full disk kept a logger from writing has been reported, and a resume makes up for it.
        with self._metrics, suppress(OSError):
            self._open_loggers.close()

    def _open(self, logger: Logger) -> None:
        with self.writing():
            with (self.path / "metrics.jsonl").open("rb") as file:  # A damaged line keeps its place in the count.
                lines = [json.loads(line) if _step_of(line) < float("inf") else {"env_step": 0} for line in file]
            logger.open(self.path, lines)
        self._open_loggers.callback(logger.close)

    def _refuse_if_used(self) -> None:
        metrics, checkpoints = self.path / "metrics.jsonl", self.checkpoints
        # A start that was killed before it wrote its config has left nothing worth keeping.
        has_content = (metrics.exists() and metrics.stat().st_size) or any(checkpoints.glob("*"))
        marks = "config.json", "summary.json", "best", "experiment.json"
        if has_content or any((self.path / name).exists() for name in marks):
            raise ConfigError(
                f"run_dir: {self.path} already holds a run. Choose another run_dir, leave it out for a new one, "
                f"or go on with that run: {self.resume_command}"
            )

    def _lock(self) -> None:
        """Lock the directory. The system releases the lock however the process ends, so it can't go stale."""
        deadline = time.monotonic() + _SECONDS_FOR_THE_LOCK
        while True:
            try:
                return fcntl.flock(self._metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ConfigError(f"run_dir: another process is writing to {self.path}. Stop it first.") from None
                time.sleep(0.05)
            except OSError as error:
                return log.warning("%s can't be locked (%s). Let no other process write to it.", self.path, error)


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["env_step"])
    except (ValueError, KeyError):
        return float("inf")


def check_is_run(run_dir: str | os.PathLike[str]) -> Path:
    path = Path(run_dir).expanduser()
    if (path / "experiment.json").is_file():
        raise UsageError(f"{path} holds a set of seeds. Pass one of its runs, as in {path / 'seed_N'}.")
    if not (path / "config.json").is_file():
        raise UsageError(f"{path} is not a run directory: it has no config.json. Pass the folder that a run wrote.")
    return path


def counters_of(ctx: LearningContext) -> dict[str, int]:
    return {"env_step": int(ctx.env_step), "env_episode": int(ctx.env_episode), "train_iter": int(ctx.train_iter)}


def summary_of(ctx: LearningContext) -> dict[str, Any]:
    """Return the content of summary.json."""
    return {**counters_of(ctx), "eval_value": finite_or_none(ctx.last_eval_value), "train_seconds": ctx.clock.seconds}


class OpenRuns(dict[Path, RunDirectory]):
    """The run directories that one task has claimed, which its middleware share."""


def open_run(path: str | os.PathLike[str], cfg: Mapping[str, Any] | None) -> RunDirectory:
    """Return the current task's run directory at this path, and claim it if this is the first call."""
    runs = current_task().shared(OpenRuns)
    resolved = Path(path).expanduser().resolve()
    if resolved not in runs:
        request = current_invocation().take_resume_request(resolved)
        runs[resolved] = RunDirectory(request.path if request else resolved, cfg, request)
        current_task().defer(runs[resolved].close)
    if cfg is not None:
        runs[resolved].record_config(cfg)
    return runs[resolved]
