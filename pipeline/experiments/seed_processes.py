"""Keeps a number of seeds running, shows them in one display, and stops them together."""

import json
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, Full, Queue
from types import FrameType

from pipeline.experiments import worker
from pipeline.experiments.experiment import Experiment
from pipeline.experiments.set_folder import SetFolder
from pipeline.kernel.invocation import Progress
from pipeline.runs.loggers.progress import Display, progress_text
from pipeline.system.portability import STOP_SIGNALS, handling_stop_signals
from pipeline.system.processes import ChildProcess

_STOPPED = {code for number in STOP_SIGNALS for code in (128 + number, -number)}
_MOST_CHUNKS = 16  # A seed that prints faster than this process can show it has to wait.
_SECONDS_FOR_LAST_LINES = 1.0


class _Process:
    """The process of one seed, and what it has printed and reported. It sets `has_printed` when there is more."""

    def __init__(self, folder: SetFolder, seed: int, has_printed: threading.Event) -> None:
        output, written = os.pipe()
        self.child = ChildProcess(
            worker.main,
            str(folder.path),
            folder.identity,
            seed,
            default_variables={"PYTHONIOENCODING": "utf-8:backslashreplace"},
            output=written,
            ignores_sigterm=False,
        )
        os.close(written)
        self.status: Progress | None = None
        self._chunks, self._unfinished = Queue[bytes](_MOST_CHUNKS), b""
        self._is_silent = False  # Its output has been read to the end.
        self._is_closed = threading.Event()
        # Windows can't wait on several pipes at once.
        threading.Thread(target=self._read, args=[output, has_printed], daemon=True, name=f"seed {seed}").start()

    def new_lines(self) -> list[str]:
        """Return the lines that it has printed since the last call, and take the progress reports out of them."""
        if has_ended := self.child.popen.returncode is not None:
            self.child.kill()  # What it has started may hold its output open.
        deadline = time.monotonic() + _SECONDS_FOR_LAST_LINES * has_ended
        with suppress(Empty):
            for _ in range(2 * _MOST_CHUNKS):
                if not self._is_silent:
                    self._unfinished += (chunk := self._chunks.get(timeout=max(0, deadline - time.monotonic())))
                    self._is_silent = not chunk
        *lines, self._unfinished = (self._unfinished + b"\n" * has_ended).replace(b"\r", b"\n").split(b"\n")
        printed = []
        for line in lines:
            text, _, status = line.decode(errors="replace").partition(worker.STATUS_MARK)
            if status:
                self.status = Progress(*json.loads(status))
            printed += [text] * bool(text.strip())
        return printed

    def close(self) -> None:
        self.child.kill()
        self._is_closed.set()

    def _read(self, output: int, has_printed: threading.Event) -> None:
        with open(output, "rb", buffering=0) as pipe:
            chunk = pipe.read(2**16)
            while not self._is_closed.is_set():
                with suppress(Full):
                    self._chunks.put(chunk, timeout=1)
                    has_printed.set()
                    if not chunk:
                        return
                    chunk = pipe.read(2**16)


class SeedProcesses:
    """Runs the seeds. Afterwards `failures` has each failed seed's reason, and `signal` the one that stopped them."""

    def __init__(
        self, experiment: Experiment, folder: SetFolder, seeds: Sequence[int], jobs: int, shows_progress: bool
    ) -> None:
        self._experiment, self._folder, self._waiting, self._jobs = experiment, folder, list(seeds), jobs
        self._shows_progress = shows_progress
        self._running: dict[int, _Process] = {}
        self._display, self._has_printed = Display(), threading.Event()
        self._is_stopping = self._is_impatient = self._has_lost_folder = False
        self.failures: dict[int, str] = {}
        self.signal: int | None = None

    def run(self) -> None:
        with handling_stop_signals(self._note):
            try:
                self._run_until_done()
            finally:
                self._close()
        if self._has_lost_folder:
            raise self._folder.loss()

    def _run_until_done(self) -> None:
        due = time.monotonic() + self._display.interval
        while (self._running or (self._waiting and self.signal is None)) and not self._is_impatient:
            self._start_or_stop()
            self._has_printed.wait(0.1)
            self._has_printed.clear()
            if not self._folder.is_in_place():  # A seed saves only into its own directory, wherever that now is.
                self._has_lost_folder, self._waiting = True, []
            for seed in list(self._running):
                self._attend(seed)
            if self._shows_progress and time.monotonic() >= due:
                self._show()
                due = time.monotonic() + self._display.interval
        if self._is_impatient:
            self._display.say("Stopped without saving.")

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._is_impatient |= self.signal is not None and number == signal.SIGINT
        self.signal = self.signal or number

    def _start_or_stop(self) -> None:
        while self.signal is None and self._waiting and len(self._running) < self._jobs:
            seed = self._waiting.pop(0)
            self._running[seed] = _Process(self._folder, seed, self._has_printed)
        if (self.signal is not None or self._has_lost_folder) and not self._is_stopping:
            self._is_stopping = True
            for process in self._running.values():
                process.child.ask_to_stop()
            self._display.say("Each seed finishes its iteration to save it; Ctrl-C stops at once.")

    def _attend(self, seed: int) -> None:
        code = (process := self._running[seed]).child.popen.poll()
        for line in process.new_lines():
            self._display.say(f"seed {seed}: {line}")
        if code is None:
            return
        self._running.pop(seed).close()
        if self._has_lost_folder:
            return
        if self._experiment.returns_of(seed) is not None:
            if self._shows_progress:
                self._display.say(
                    f"seed {seed}: done  {progress_text(process.status) if process.status else ''}".rstrip()
                )
        elif self.signal is None or code not in _STOPPED:
            self.failures[seed] = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
            self._display.say(f"seed {seed}: failed ({self.failures[seed]})")

    def _show(self) -> None:
        rows = {f"seed {seed}": each.status or "starting" for seed, each in self._running.items()}
        self._display.show(rows | ({"waiting": str(len(self._waiting))} if self._waiting else {}))

    def _close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()
        if self._shows_progress:
            self._display.show({})
        self._display.close()
