"""Runs each env in a thread of its own, and optionally their coroutines on one event loop."""

import asyncio
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from pipeline.envs.faults import Fault, Phase
from pipeline.envs.timeouts import CLOSE_SECONDS, Timeouts
from pipeline.envs.workers.executor import POLL_SECONDS, EnvExecutor, poll_seconds
from pipeline.envs.workers.messages import PHASE_OF, Arguments, Method, Replies
from pipeline.envs.workers.service import EnvService, check_distinct_envs
from pipeline.envs.wrappers import worker_thread


class _EnvThread(threading.Thread):
    """Serves one env. It is a daemon, because a thread that hangs can't be killed and must not keep the process alive.

    It has one request at a time. When `reply` is set, it puts itself on the `finished` queue.
    """

    def __init__(
        self, env_id: int, finished: "SimpleQueue[_EnvThread]", loop: asyncio.AbstractEventLoop | None
    ) -> None:
        super().__init__(name=f"rlpipe-env-{env_id}", daemon=True)
        self.env_id, self.service = env_id, EnvService(self._report)
        self.method: Method = "build"  # Of the latest request.
        self.reply: object = None
        self.phase: Phase | None = None  # None while it is idle.
        self.phase_began = 0.0
        self._inbox: SimpleQueue[Arguments | None] = SimpleQueue()
        self._finished, self._loop = finished, loop
        self.start()

    def request(self, method: Method, argument: object) -> None:
        self.method = method
        self._inbox.put({self.env_id: argument})

    def stop(self) -> None:
        """Have the thread close its env and end, once its present request is done."""
        self._inbox.put(None)

    def run(self) -> None:
        if self._loop is not None:
            worker_thread.loop = self._loop
        while (arguments := self._inbox.get()) is not None:
            try:
                self.reply = self.service.handle(self.method, arguments)[self.env_id]
            except BaseException as error:  # Whatever it is, the manager must not wait for ever.
                self.reply = Fault.of(error, PHASE_OF[self.method])
            self.phase = None
            self._finished.put(self)
        self.service.close_all()

    def _report(self, env_id: int, phase: Phase) -> None:
        self.phase_began = time.monotonic()  # First, so that a reader never pairs the new phase with an old time.
        self.phase = phase


class ThreadExecutor(EnvExecutor):
    def __init__(self, timeouts: Timeouts, *, with_event_loop: bool) -> None:
        self._timeouts = timeouts
        self._threads: dict[int, _EnvThread] = {}
        self._finished: SimpleQueue[_EnvThread] = SimpleQueue()
        self._next_check = 0.0
        self._loop = asyncio.new_event_loop() if with_event_loop else None
        if self._loop is not None:
            self._loop_thread = threading.Thread(
                target=_run_loop, args=[self._loop], name="rlpipe-env-loop", daemon=True
            )
            self._loop_thread.start()

    def send(self, method: Method, arguments: Arguments) -> None:
        for env_id, argument in arguments.items():
            if env_id not in self._threads:
                self._threads[env_id] = _EnvThread(env_id, self._finished, self._loop)
            self._threads[env_id].request(method, argument)

    def wait(self, timeout: float | None) -> Replies:
        replies: Replies = {}
        with suppress(Empty):
            thread = self._finished.get(timeout=poll_seconds(timeout))
            while True:
                if self._threads.get(thread.env_id) is thread:
                    replies[thread.env_id] = thread.reply
                if thread.method == "build":
                    check_distinct_envs(
                        [runner for each in self._threads.values() for runner in each.service.runners.copy().values()]
                    )
                thread = self._finished.get_nowait()
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + POLL_SECONDS
            replies |= self._abandon_overdue()
        return replies

    def close(self) -> None:
        threads, self._threads = self._threads.values(), {}
        for thread in threads:
            thread.stop()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop_thread.join(1.0)
            self._loop = None

    def _abandon_overdue(self) -> Replies:
        """Give up on threads that are out of time. If one ever returns, it closes its env, and its reply is ignored."""
        faults: Replies = {}
        for env_id, thread in list(self._threads.items()):
            if (phase := thread.phase) and (fault := self._timeouts.fault_if_overdue(phase, thread.phase_began)):
                self._threads.pop(env_id).stop()
                faults[env_id] = fault
        return faults


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On leaving, it cancels what still runs.
        while True:
            with suppress(SystemExit):  # An env that exits takes the loop down with it; the others need it.
                runner.get_loop().run_forever()
                break
