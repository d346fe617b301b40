"""What `task.router.link` is on every node."""

import pickle
import threading
from typing import Any

import cloudpickle

from pipeline.cluster.plan import Plan
from pipeline.kernel.errors import UsageError
from pipeline.kernel.events import Payload
from pipeline.kernel.router import LaunchRecord
from pipeline.kernel.task import current_task
from pipeline.system.imports import import_object


class Link:
    is_preempted = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._task: Any = None
        self._early_events: list[tuple[str, bytes]] = []
        self._event_lock = threading.Lock()

    @property
    def is_alone(self) -> bool:
        return False

    def launch_record(self) -> LaunchRecord | None:
        return None

    def prepare(self) -> None:
        """Before each run of a task. Events wait until now, when its listeners are there."""
        task = current_task()
        import_object("middleware.exchange.exchangers:add_exchangers", "launch")(task)
        with self._event_lock:
            self._task = task
            for event, payload in self._early_events:
                task.emit_here(event, pickle.loads(payload))
            self._early_events.clear()

    def deliver(self, event: str, payload: bytes) -> None:
        with self._event_lock:
            if self._task is None:
                self._early_events.append((event, payload))
            elif self._task.running:
                self._task.emit_here(event, pickle.loads(payload))

    def end_run(self, ctx: Any) -> None:
        """After a run's last hook."""

    @staticmethod
    def packed(event: str, payload: Payload) -> bytes:
        try:
            return bytes(cloudpickle.dumps(payload))
        except Exception as error:
            raise UsageError(f"The event {event!r} can't go to other nodes ({error}). Pass only_local=True.") from error
