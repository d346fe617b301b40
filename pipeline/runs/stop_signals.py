"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop at the end of the iteration."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from pipeline.envs.hang_watch import EnvCallWatch
from pipeline.kernel.invocation import current_invocation
from pipeline.system.interactive import is_interactive
from pipeline.system.portability import STOP_SIGNALS, interrupt_main_thread

HUNG_SECONDS = 5.0
# A shell starts background jobs like this, which is no wish of the script's.
_IGNORED_AT_START = {signal.SIGINT: signal.SIG_IGN} if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else {}


class Stopped(SystemExit):
    """Ends a script with 128 + the signal's number, and without a traceback."""

    @staticmethod
    def by(number: int) -> BaseException:
        """Return what to raise after this signal. In a notebook or at a prompt, Ctrl-C ends only the cell."""
        if number == signal.SIGINT and is_interactive():
            return _CellInterrupted()
        return (_Interrupted if number == signal.SIGINT else Stopped)(128 + number)


class _Interrupted(Stopped, KeyboardInterrupt):
    """The exit after Ctrl-C. It is also a `KeyboardInterrupt`, for scripts that catch that."""


class _CellInterrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        """Give IPython one line to show in place of the traceback."""
        return ["KeyboardInterrupt"]


class StopRequest:
    """Records a stop signal in `signal`. A second Ctrl-C stops the run at once, and so does an env that hangs."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._replaced: dict[int, Any] = {}
        self._process = os.getpid()
        self._is_hung = False

    def listen(self) -> None:
        """Install the signal handlers, unless the user has their own or this is not the main thread."""
        if self._replaced or threading.current_thread() is not threading.main_thread():
            return
        self.signal = None
        for number in STOP_SIGNALS:
            if signal.getsignal(number) in (
                signal.SIG_DFL,
                signal.default_int_handler,
                _IGNORED_AT_START.get(number, signal.SIG_DFL),
            ):
                self._replaced[number] = signal.signal(number, self._handle)

    def stop_listening(self) -> None:
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked child has inherited this handler.
            self.stop_listening()
            signal.raise_signal(number)
        elif self.signal is None:
            self.signal = number
            cause = "Interrupted" if number == signal.SIGINT else "Terminated"
            if current_invocation().report_progress is None:
                _say(f"{cause}. Finishing this iteration to save it; Ctrl-C stops at once.")
            threading.Thread(target=self._watch_envs, daemon=True, name="rlpipe-stopping").start()
        elif number == signal.SIGINT or self._is_hung:  # Schedulers may send SIGTERM twice: to the group, and to us.
            _say("An env hangs. Stopped without saving." if self._is_hung else "Stopped without saving.")
            self.stop_listening()
            raise Stopped.by(number)

    def _watch_envs(self) -> None:
        main = threading.main_thread().ident or 0
        watch = EnvCallWatch(main)
        while self._replaced and self.signal is not None:
            if watch.seconds_in_call() > HUNG_SECONDS:
                self._is_hung = True
                interrupt_main_thread(self.signal)
                return
            time.sleep(0.1)


def _say(message: str) -> None:
    """Write to stderr without `sys.stderr`, whose own code the signal may have interrupted."""
    with suppress(OSError):
        over_the_bar = "\r\x1b[K" if os.isatty(2) and os.environ.get("TERM") != "dumb" else ""
        os.write(2, f"{over_the_bar}{message}\n".encode())
