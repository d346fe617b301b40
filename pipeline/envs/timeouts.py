"""How long an env may take in each phase, and the alarm that enforces that within this process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from pipeline.envs.faults import CLOSE, CONSTRUCTOR, IMPORT, INIT_FN, STEP, Fault, Overdue, Phase
from pipeline.system.portability import alarm_handler, can_set_alarm, set_alarm

CLOSE_SECONDS = 3.0
_START_PHASES = (IMPORT, INIT_FN, CONSTRUCTOR)


@dataclass(frozen=True)
class Timeouts:
    """The config's two time limits, in seconds. None means no limit."""

    step_timeout: float | None = None
    start_timeout: float | None = None

    def seconds_for(self, phase: Phase) -> float | None:
        if phase == CLOSE:
            return CLOSE_SECONDS
        if phase not in _START_PHASES:
            return self.step_timeout
        limit = self.start_timeout or (self.step_timeout and max(self.step_timeout, 5.0))
        # Importing a large library is slow, and no sign of a hang.
        return limit and max(limit, 60.0) if phase == IMPORT else limit

    def describe_overrun(self, phase: Phase) -> str:
        key = "env.start_timeout" if phase in _START_PHASES else "env.step_timeout"
        return f"it timed out, taking more than {self.seconds_for(phase):g} s ({key})"

    def fault_if_overdue(self, phase: Phase, began: float) -> Fault | None:
        """Return the fault of a worker that entered `phase` at the `time.monotonic` of `began`, if it is overdue."""
        limit = self.seconds_for(phase)
        if limit is None or time.monotonic() - began <= limit:
            return None
        return Fault(phase, self.describe_overrun(phase), env_is_lost=True)


class Alarm:
    """Times out an env in this process.

    In the main thread, a signal interrupts Python code and system calls. C code that never returns to
    Python can't be stopped. In other threads, and on Windows, an overrun is only noticed afterwards.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._phase: Phase = STEP
        self._began = 0.0
        self._uses_signal = False

    @contextmanager
    def armed(self, phase: Phase) -> Iterator[None]:
        self._uses_signal = can_set_alarm()
        with alarm_handler(self._raise_overdue) if self._uses_signal else nullcontext():
            self._start(phase)
            yield
            self._check()

    def enter(self, phase: Phase) -> None:
        """Start the clock again for another phase."""
        self._check()
        self._start(phase)

    def _start(self, phase: Phase) -> None:
        self._phase, self._began = phase, time.monotonic()
        if self._uses_signal:
            set_alarm(self._timeouts.seconds_for(phase))

    def _check(self) -> None:
        limit = self._timeouts.seconds_for(self._phase)
        if limit is not None and not self._uses_signal and time.monotonic() - self._began > limit:
            self._raise_overdue()

    def _raise_overdue(self, *_: object) -> None:
        raise Overdue(self._timeouts.describe_overrun(self._phase))
