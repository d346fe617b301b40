"""Node 0's link to the others: a mailbox for each, and a watch on their pulse."""

import itertools
import pickle
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from queue import Empty, SimpleQueue
from typing import Any

from pipeline.cluster.links.base import Link
from pipeline.cluster.plan import Backend, Connection, Plan
from pipeline.cluster.program import Program
from pipeline.kernel.errors import TrainingError, UsageError
from pipeline.kernel.events import Payload
from pipeline.kernel.invocation import current_invocation
from pipeline.kernel.router import LaunchRecord, Role

COUNTERS = ("env_step", "env_episode", "train_iter", "last_eval_value")
_SECONDS_TO_START = 90.0
Message = tuple[Any, ...]


class _Peer:
    def __init__(self, node: int, connection: Connection, patience: float) -> None:
        self.node, self.connection = node, connection
        self.outbox: SimpleQueue[Message | None] = SimpleQueue()
        self.deadline = time.monotonic() + patience
        self.was_heard = False
        self.threads: list[threading.Thread] = []

    def write(self) -> None:
        """On a thread of its own, so that a node that has frozen holds up nobody."""
        with suppress(EOFError, OSError):
            while (message := self.outbox.get()) is not None:
                self.connection.send(message)


class LeaderLink(Link):
    def __init__(self, plan: Plan, backend: Backend, launched_with: Any) -> None:
        super().__init__(plan)
        self.backend, self._launched_with = backend, launched_with
        self.program: Program | None = None
        self.signal: int | None = None  # One that a launcher in another process has received.
        self.can_save = self.has_run = False
        self.ticket_numbers = itertools.count()
        self._peers: dict[int, _Peer] = {}
        self._inbox: SimpleQueue[tuple[_Peer, Message]] = SimpleQueue()
        self._unsent_events: list[Message] = []
        self._checked_at = time.monotonic()
        self._restarts = 0

    @property
    def settings(self) -> Any:
        """The `cluster` section: of the config that was loaded last, or else what the launcher knew."""
        loads = current_invocation().config_loads
        return loads[-1].result["cluster"] if loads else self._launched_with

    def launch_record(self) -> LaunchRecord:
        return LaunchRecord(asdict(self.plan), self.settings)

    @property
    def is_alone(self) -> bool:
        return not self._peers

    def nodes(self, role: Role) -> list[int]:
        return [node for node in self.plan.nodes(role) if node in self._peers]

    def start_nodes(self, incarnation: int) -> bool:
        """Returns False if they run already."""
        if self._peers:
            return False
        self._settings = self.settings
        for node in range(1, self.plan.size):
            self._start(node, incarnation, _SECONDS_TO_START)
        for message in self._unsent_events:
            self.broadcast(message)
        return True

    def replace(self, node: int, problem: str, incarnation: int) -> str | None:
        """Start another in a lost node's place, or drop it. Says what happened; raises if the run can't go on."""
        was_heard, role = self._drop(node).was_heard, self.plan.role_of(node)
        said = f"The {self.plan.name_of(node)} {problem}."
        if role is Role.LEARNER or not self.backend.can_replace:
            raise TrainingError(f"{said} The run can't go on without it; `rlpipe resume` continues it.")
        if was_heard and self._restarts < self._settings.max_restarts:
            self._restarts += 1
            self._start(node, incarnation, self._settings.timeout)
            return f"{said} Replacing it (restart {self._restarts} of {self._settings.max_restarts})."
        if not self.nodes(role):
            raise TrainingError(f"{said} No {role.value} is left, after {self._restarts} restarts.")
        return f"{said} Going on without it."

    def send(self, node: int, message: Message) -> None:
        """Pickled at once, so what it holds may change afterwards."""
        self._peers[node].outbox.put(("order", pickle.dumps(message, pickle.HIGHEST_PROTOCOL)))

    def preempt(self, node: int) -> None:
        self._peers[node].outbox.put(("preempt",))

    def broadcast(self, message: Message, but: int = 0) -> None:
        for node, peer in list(self._peers.items()):
            if node != but:
                peer.outbox.put(message)

    def receive(self, wait: bool = True) -> tuple[int, Message] | None:
        """The next message and its sender; ("lost", why) for a node that died or froze. Raises a node's error."""
        while True:
            try:
                peer, message = self._inbox.get(timeout=0.5) if wait else self._inbox.get_nowait()
            except Empty:
                if (silent := self._silent_peer()) is not None:
                    return silent.node, ("lost", "has stopped answering" if silent.was_heard else "did not start")
                if not wait:
                    return None
                continue
            if self._peers.get(peer.node) is not peer:
                continue
            if message[0] == "error":
                kind = UsageError if message[1] else TrainingError
                raise kind(f"The {self.plan.name_of(peer.node)} failed: {message[2]}")
            return peer.node, message

    def emit(self, event: str, payload: Payload) -> None:
        message = ("event", event, self.packed(event, payload))
        self.broadcast(message) if self._peers else self._unsent_events.append(message)

    def end_run(self, ctx: Any) -> None:
        self.has_run = True
        for node in list(self._peers):
            self.send(node, ("finish", {name: getattr(ctx, name) for name in COUNTERS}))

    def wait_for_nodes(self) -> None:
        """Until each has come to the end of the script."""
        self.broadcast(("close",))
        while self._peers and (received := self.receive()):
            if received[1][0] in ("done", "lost"):
                self._drop(received[0])

    def close(self) -> None:
        self.broadcast(("abort",))
        dropped = [self._drop(node) for node in list(self._peers)]
        self.backend.close()
        deadline = time.monotonic() + 2
        for thread in (thread for peer in dropped for thread in peer.threads):
            thread.join(max(0, deadline - time.monotonic()))

    def _start(self, node: int, incarnation: int, patience: float) -> None:
        assert self.program is not None
        role = self.plan.role_of(node)
        own = self._settings.collectors if role is Role.COLLECTOR else []
        overrides = own[node - self.plan.learners] if own else {}
        program = self.program.for_node(overrides, with_code=self.backend.ships_code)
        peer = self._peers[node] = _Peer(node, self.backend.connect(node, role, self._settings), patience)
        peer.outbox.put(("start", self.plan, node, incarnation, program, self._settings.timeout))
        peer.threads = [
            threading.Thread(target=peer.write, daemon=True),
            threading.Thread(target=self._read, args=[peer], daemon=True),
        ]
        for thread in peer.threads:
            thread.start()

    def _drop(self, node: int) -> _Peer:
        peer = self._peers.pop(node)
        peer.outbox.put(None)
        peer.connection.close()
        return peer

    def _read(self, peer: _Peer) -> None:
        message: Message = ("pulse",)
        try:
            while message[0] != "done":
                message = peer.connection.recv()
                peer.deadline, peer.was_heard = time.monotonic() + self._settings.timeout, True
                if message[0] == "event":
                    self.broadcast(message, but=peer.node)
                    self.deliver(*message[1:])
                elif message[0] != "pulse":
                    self._inbox.put((peer, message))
        except (EOFError, OSError):
            self._inbox.put((peer, ("lost", "has died")))
        except Exception as error:
            self._inbox.put((peer, ("error", False, f"what it sent can't be read here: {error!r}")))

    def _silent_peer(self) -> _Peer | None:
        now, before = time.monotonic(), self._checked_at
        self._checked_at = now
        if now - before > 5:  # This process may itself have been stopped, and its readers have yet to catch up.
            return None
        return next((peer for peer in self._peers.values() if now > peer.deadline), None)
