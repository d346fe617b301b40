"""The life of every node but the first."""

import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from pipeline.cluster.links.base import Link
from pipeline.cluster.plan import Connection, Plan
from pipeline.envs.hang_watch import EnvCallWatch
from pipeline.kernel import startup
from pipeline.kernel.errors import UsageError
from pipeline.kernel.events import Payload
from pipeline.kernel.invocation import invoked


class FollowerLink(Link):
    def __init__(self, plan: Plan, connection: Connection, timeout: float) -> None:
        super().__init__(plan)
        self._timeout, self._watch = timeout, EnvCallWatch(threading.get_ident())
        self.is_preempted = False
        self.closed = threading.Event()
        self._connection, self._sending, self._is_done = connection, threading.Lock(), threading.Event()
        self._inbox: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        for work in (self._read, self._pulse):
            threading.Thread(target=work, daemon=True).start()

    def send(self, *message: Any) -> None:
        with self._sending, suppress(EOFError, OSError):  # The reader sees that too, and ends this process.
            if not self._is_done.is_set():
                self._connection.send(message)
            if message[0] == "done":
                self._is_done.set()

    def receive(self) -> tuple[Any, ...]:
        """Node 0's next order. It is unpacked here, where that can't import a module that is being imported."""
        message = self._inbox.get()
        if message[0] == "close":  # Its script has ended, so no further run of ours would get an order.
            raise SystemExit(0)
        order: tuple[Any, ...] = pickle.loads(message[1])
        return order

    def emit(self, event: str, payload: Payload) -> None:
        self.send("event", event, self.packed(event, payload))

    def _read(self) -> None:
        while not self.closed.is_set():
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                _exit(1, "The learner (rank 0) is gone, so this node ends too.")
            except Exception:
                self.send("error", False, f"it can't read what the learner sent:\n{traceback.format_exc()}")
                continue
            if message[0] == "abort":
                _exit(0)
            elif message[0] == "event":
                self.deliver(*message[1:])
            elif message[0] == "preempt":
                self.is_preempted = True
            else:
                self.is_preempted = False
                self._inbox.put(message)
                if message[0] == "close":
                    self.closed.set()

    def _pulse(self) -> None:
        while not self._is_done.is_set():
            if self._watch.seconds_in_call() > self._timeout and self._watch.is_in_untimed_step:
                self.send("lost", f"has been in one env step for more than cluster.timeout={self._timeout:g} s")
            self.send("pulse")
            self._is_done.wait(1)


def serve(connection: Connection) -> None:
    """Run the program that node 0 sends, in the role that it gives."""
    startup.begin()
    try:
        order, *details = connection.recv()
    except EOFError:
        _exit(1, "The learner (rank 0) ended before the run began.")
    if order != "start":
        return
    plan, node, incarnation, program, timeout = details
    link = FollowerLink(plan, connection, timeout)
    router = plan.router(node, link, incarnation=incarnation, has_own_batch_size=program.has_own_batch_size)
    try:
        with invoked(router=router, replay=plan.replay_access(node), fixed_configs=program.loaded):
            program.run()
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            is_usage = isinstance(error, UsageError)
            link.send("error", is_usage, str(error) if is_usage else f"\n{traceback.format_exc().rstrip()}")
    _flush()
    link.send("ended")
    link.closed.wait()
    link.send("done")


def _exit(code: int, reason: str = "") -> Any:
    if reason:
        print(reason, file=sys.stderr)
    _flush()
    os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
