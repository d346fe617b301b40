"""A thread for each env, and optionally one event loop for their coroutines."""

import asyncio
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from pipeline.envs.faults import CLOSE_SECONDS, Fault, Limits
from pipeline.envs.workers.executor import Backend, overdue, slice_of_wait
from pipeline.envs.workers.inline import check_distinct
from pipeline.envs.workers.service import PHASE_OF, EnvService, Replies
from pipeline.envs.wrappers import worker_thread


class _Worker(threading.Thread):
    """A daemon, because a thread that hangs can't be killed and must not keep the process alive."""

    def __init__(self, env_id: int, outbox: SimpleQueue[Any], loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__(name=f"rlpipe-env-{env_id}", daemon=True)
        self.inbox: SimpleQueue[tuple[str, dict[int, Any]] | None] = SimpleQueue()
        self.service = EnvService(self._report)
        self.activity: tuple[str, float] | None = None
        self._outbox, self._loop = outbox, loop
        self.start()

    def run(self) -> None:
        if self._loop is not None:
            worker_thread.loop = self._loop
        while (request := self.inbox.get()) is not None:
            method, arguments = request
            try:
                replies = self.service.handle(method, arguments)
            except BaseException as error:  # Whatever it is, the manager must not wait for ever.
                replies = [(env_id, Fault.of(error, PHASE_OF[method])) for env_id in arguments]
            self.activity = None
            self._outbox.put((self, method, replies))
        self.service.close_all()

    def _report(self, env_id: int, phase: str) -> None:
        self.activity = (phase, time.monotonic())


class ThreadBackend(Backend):
    def __init__(self, limits: Limits, *, with_event_loop: bool) -> None:
        self._limits = limits
        self._workers: dict[int, _Worker] = {}
        self._outbox: SimpleQueue[tuple[_Worker, str, Replies]] = SimpleQueue()
        self._next_check = 0.0
        self._loop = asyncio.new_event_loop() if with_event_loop else None
        if self._loop is not None:
            self._loop_thread = threading.Thread(
                target=_run_loop, args=[self._loop], name="rlpipe-env-loop", daemon=True
            )
            self._loop_thread.start()

    def send(self, method: str, arguments: dict[int, Any]) -> None:
        for env_id, argument in arguments.items():
            if env_id not in self._workers:
                self._workers[env_id] = _Worker(env_id, self._outbox, self._loop)
            self._workers[env_id].inbox.put((method, {env_id: argument}))

    def wait(self, timeout: float | None) -> Replies:
        replies: Replies = []
        with suppress(Empty):
            worker, method, answers = self._outbox.get(timeout=slice_of_wait(timeout))
            while True:
                replies += [answer for answer in answers if self._workers.get(answer[0]) is worker]
                if method == "build":
                    check_distinct(
                        [
                            runner.env
                            for each in self._workers.values()
                            for runner in each.service.runners.copy().values()
                        ]
                    )
                worker, method, answers = self._outbox.get_nowait()
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + slice_of_wait(None)
            replies += self._abandon_overdue()
        return replies

    def close(self) -> None:
        workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.inbox.put(None)
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in workers:
            worker.join(max(0.0, deadline - time.monotonic()))
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop_thread.join(1.0)
            self._loop = None

    def _abandon_overdue(self) -> Replies:
        """Such a thread is left to close its env if it ever returns, and its reply is ignored."""
        faults: Replies = []
        for env_id, worker in list(self._workers.items()):
            if (activity := worker.activity) and (fault := overdue(self._limits, *activity)):
                self._workers.pop(env_id).inbox.put(None)
                faults.append((env_id, fault))
        return faults


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On leaving, it cancels what still runs.
        while True:
            with suppress(SystemExit):  # An env that exits takes the loop down with it; the others need it.
                runner.get_loop().run_forever()
                break
