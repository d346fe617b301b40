"""What can go wrong in an env, and how long it may take."""

import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from pipeline.kernel.errors import TrainingError, UsageError

IMPORT, INIT_FN, CONSTRUCTOR, RESET, STEP, CALL, CLOSE = PHASES = (
    "import", "init_fn", "constructor", "reset", "step", "call", "close",
)  # fmt: skip
CLOSE_SECONDS = 3.0


class EnvError(TrainingError):
    """An env raised, died, hung or gave bad data. `env_id` is None if a vector env failed as a whole."""

    def __init__(self, message: str, env_id: int | None = None, phase: str | None = None) -> None:
        super().__init__(message)
        self.env_id, self.phase = env_id, phase


class BadData(Exception):
    """Its message says it all, so it is reported without a traceback."""


class Overdue(BaseException):
    """Raised inside an env that is out of time. Not an `Exception`, so that the env does not swallow it."""


@dataclass
class Fault:
    """A failure as plain data, which can cross from a worker. It stands in for the result that was asked for."""

    phase: str
    problem: str
    details: str = ""
    usage_error: type[UsageError] | None = None
    lost: bool = False  # The env is gone with its process or thread.
    innocent: bool = False  # The env was lost only because it shared a worker with one that failed.

    @classmethod
    def of(cls, error: BaseException, phase: str) -> Self:
        if isinstance(error, UsageError):
            return cls(phase, str(error), usage_error=type(error))
        if isinstance(error, BadData):
            return cls(phase, str(error))
        problem = str(error) if isinstance(error, Overdue) else f"it raised {type(error).__name__}: {error}"
        return cls(phase, problem, "".join(traceback.format_exception(error)).rstrip())

    def headline(self, env_id: int | None) -> str:
        return f"{'The vector env' if env_id is None else f'Env {env_id}'} failed in {self.phase}: {self.problem}"

    def error(self, env_id: int | None, advice: str = "") -> Exception:
        if self.usage_error is not None:
            return self.usage_error(self.problem)
        return EnvError("\n".join(filter(None, [self.headline(env_id), self.details, advice])), env_id, self.phase)


@dataclass(frozen=True)
class Limits:
    """Seconds for each phase; None is for ever."""

    step_timeout: float | None = None
    start_timeout: float | None = None

    def of(self, phase: str) -> float | None:
        if phase == CLOSE:
            return CLOSE_SECONDS
        if phase not in (IMPORT, INIT_FN, CONSTRUCTOR):
            return self.step_timeout
        limit = self.start_timeout or (self.step_timeout and max(self.step_timeout, 5.0))
        # Importing a large library is slow, and no sign of a hang.
        return limit and max(limit, 60.0) if phase == IMPORT else limit

    def overrun(self, phase: str) -> str:
        key = "env.start_timeout" if phase in (IMPORT, INIT_FN, CONSTRUCTOR) else "env.step_timeout"
        return f"it timed out, taking more than {self.of(phase):g} s ({key})"


class Alarm:
    """Times out an env in this process.

    In the main thread, SIGALRM interrupts Python code and system calls. C code that never returns
    to Python can't be stopped, and in other threads an overrun is only noticed afterwards.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._phase, self._began = STEP, 0.0
        self._signals = False

    @contextmanager
    def armed(self, phase: str) -> Iterator[None]:
        self._signals = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        if self._signals:
            outer_handler = signal.signal(signal.SIGALRM, self._ring)
            outer_timer = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            self._start(phase)
            yield
            self._check()
        finally:
            if self._signals:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, outer_handler)
                signal.setitimer(signal.ITIMER_REAL, *outer_timer)

    def enter(self, phase: str) -> None:
        """Start the clock again for another phase."""
        self._check()
        self._start(phase)

    def _start(self, phase: str) -> None:
        self._phase, self._began = phase, time.monotonic()
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, self._limits.of(phase) or 0)

    def _check(self) -> None:
        limit = self._limits.of(self._phase)
        if limit is not None and not self._signals and time.monotonic() - self._began > limit:
            self._ring()

    def _ring(self, *_: object) -> None:
        raise Overdue(self._limits.overrun(self._phase))
