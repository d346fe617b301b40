"""Keeps a number of seeds running, shows them in one display, and stops them together."""

import json
import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from types import FrameType

from pipeline.experiments import worker
from pipeline.experiments.experiment import Experiment
from pipeline.kernel.invocation import Progress
from pipeline.runs.loggers.progress import Display, progress_text
from pipeline.system.processes import ChildProcess


class _Process:
    """The process of one seed, and what it has printed and reported."""

    def __init__(self, experiment: Experiment, seed: int) -> None:
        self.output, written = os.pipe()
        os.set_blocking(self.output, False)
        self._child = ChildProcess(worker.main, str(experiment.path), seed, output=written, ignores_sigterm=False)
        self.popen = self._child.popen
        os.close(written)
        self.status: Progress | None = None
        self.is_silent = False  # It has closed its output.
        self._unfinished = b""

    def new_lines(self) -> list[str]:
        """Return the lines that it has printed since the last call, and take the progress reports out of them."""
        has_ended = self.popen.returncode is not None
        with suppress(BlockingIOError):
            while len(self._unfinished) < 2**20 and not self.is_silent:
                self._unfinished += (chunk := os.read(self.output, 2**16))
                self.is_silent = not chunk
        *lines, self._unfinished = (self._unfinished + b"\n" * has_ended).replace(b"\r", b"\n").split(b"\n")
        printed = []
        for line in lines:
            text, _, status = line.decode(errors="replace").partition(worker.STATUS_MARK)
            if status:
                self.status = Progress(*json.loads(status))
            printed += [text] * bool(text.strip())
        return printed

    def close(self) -> None:
        self._child.kill()
        os.close(self.output)


class SeedProcesses:
    """Runs the seeds. Afterwards `failures` has each failed seed's reason, and `signal` the one that stopped them."""

    def __init__(self, experiment: Experiment, seeds: Sequence[int], jobs: int, shows_progress: bool) -> None:
        self._experiment, self._waiting, self._jobs = experiment, list(seeds), jobs
        self._shows_progress = shows_progress
        self._running: dict[int, _Process] = {}
        self._display = Display()
        self._is_stopping = self._is_impatient = False
        self.failures: dict[int, str] = {}
        self.signal: int | None = None

    def run(self) -> None:
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._note))
            stack.callback(self._close)
            due = time.monotonic() + self._display.interval
            while (self._running or (self._waiting and self.signal is None)) and not self._is_impatient:
                self._start_or_stop()
                select.select([each.output for each in self._running.values() if not each.is_silent], [], [], 0.1)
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
            self._running[seed] = _Process(self._experiment, seed)
        if self.signal is not None and not self._is_stopping:
            self._is_stopping = True
            self._display.say("Each seed finishes its iteration to save it; Ctrl-C stops at once.")
            for process in self._running.values():
                process.popen.terminate()

    def _attend(self, seed: int) -> None:
        code = (process := self._running[seed]).popen.poll()
        for line in process.new_lines():
            self._display.say(f"seed {seed}: {line}")
        if code is None:
            return
        self._running.pop(seed).close()
        if self._experiment.returns_of(seed) is not None:
            if self._shows_progress:
                self._display.say(
                    f"seed {seed}: done  {progress_text(process.status) if process.status else ''}".rstrip()
                )
        elif self.signal is None or code not in (128 + signal.SIGTERM, -signal.SIGTERM):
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
