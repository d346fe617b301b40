"""Named events. Listeners run on one background thread, in the order of the emits."""

from __future__ import annotations

import contextvars
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

Payload = tuple[tuple[Any, ...], dict[str, Any]]


class _Listener(NamedTuple):
    event: str
    function: Callable[..., object]
    once: bool


class EventBus:
    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._listeners: list[_Listener] = []
        self._waiters: list[tuple[str, SimpleQueue[Payload]]] = []
        self._unfinished = 0
        self._changed = threading.Condition()
        self._worker: ThreadPoolExecutor | None = None

    def on(self, event: str, function: Callable[..., object], *, once: bool = False) -> None:
        with self._changed:
            self._listeners.append(_Listener(event, function, once))

    def off(self, pattern: str, function: Callable[..., object] | None = None) -> None:
        with self._changed:
            self._listeners = [
                listener
                for listener in self._listeners
                if not (fnmatchcase(listener.event, pattern) and function in (None, listener.function))
            ]

    def emit(self, event: str, payload: Payload) -> None:
        with self._changed:
            for awaited, inbox in self._waiters:
                if awaited == event:
                    inbox.put(payload)
            for listener in [each for each in self._listeners if each.event == event]:
                if listener.once:
                    self._listeners.remove(listener)
                if self._worker is None:
                    self._worker = ThreadPoolExecutor(1, "rlpipe-events")
                self._unfinished += 1
                self._worker.submit(contextvars.copy_context().run, self._deliver, listener, payload)

    def wait_for(self, event: str, timeout: float) -> Payload | None:
        inbox: SimpleQueue[Payload] = SimpleQueue()
        with self._changed:
            self._waiters.append((event, inbox))
        try:
            return inbox.get(timeout=None if math.isinf(timeout) else timeout)
        except Empty:
            return None
        finally:
            with self._changed:
                self._waiters.remove((event, inbox))

    def raise_listener_error(self) -> None:
        if self.errors:
            first = self.errors[0]
            self.errors.clear()
            raise first

    def drain(self) -> None:
        """Wait until every event so far has been handled, and raise what a listener raised."""
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished == 0)
        self.raise_listener_error()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            self.off("*")
            if self._worker is not None:
                self._worker.shutdown(wait=False, cancel_futures=True)
                self._worker = None

    def _deliver(self, listener: _Listener, payload: Payload) -> None:
        try:
            listener.function(*payload[0], **payload[1])
        except BaseException as error:
            error.add_note(f"Raised by a listener of the event {listener.event!r}.")
            self.errors.append(error)
        finally:
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()
