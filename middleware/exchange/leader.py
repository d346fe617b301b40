"""Node 0's side of the exchange. A collector works only on a ticket, which brings it the newest weights."""

import math
import time
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any, cast

from middleware.exchange.merging import Piece, merge
from middleware.exchange.remote_evaluation import RemoteScoring
from middleware.exchange.traffic import Layout
from middleware.exchange.weights import Weights, packed, weights_of
from pipeline import ConfigError, OnlineRLContext, Role, TrainingError, UsageError, current_task
from pipeline.cluster.links.leader import LeaderLink
from pipeline.cluster.process_groups import Learners, host_store
from pipeline.kernel.errors import log
from pipeline.policies.adapter import adapt
from pipeline.runs.checkpoints.snapshot import TaskState
from pipeline.runs.directory import OpenRuns
from pipeline.runs.stop_signals import StopRequest


@dataclass
class _Ticket:
    number: int
    iteration: int
    piece: Piece | None = None


class Leader:
    def __init__(self, chief: LeaderLink, layout: Layout) -> None:
        self._chief, self._layout, self._settings = chief, layout, chief.settings
        self.incarnations = 0
        self._has_started = False
        self._iteration = 0
        self._tickets: dict[int, _Ticket] = {}
        self._sent_ahead: dict[int, _Ticket] = {}
        self._lanes: dict[int, int] = {}
        self._weights: Weights | None = None
        self._handles: list[Any] | None = None
        self._scoring = RemoteScoring(chief, layout)
        self._check()

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        task = current_task()
        if not self._has_started:
            self._start(ctx)
        self._weights = None
        if isinstance(ctx, OnlineRLContext):
            self._gather(ctx)
        else:
            self._keep_pace()
        self._iteration += 1
        try:
            yield
        except TrainingError:
            self._hear_from_learners()
            raise
        self._weights = None
        if self._chief.plan.evaluators:
            self._handle_arrived()
            self._scoring.after_iteration(ctx, lambda: self._handle(*self._next()))
        self._chief.can_save = bool(task.shared(OpenRuns))
        if self._chief.signal is not None:
            task.shared(StopRequest).signal = self._chief.signal

    def _check(self) -> None:
        plan, settings = self._chief.plan, self._settings
        if not plan.collectors and isinstance(current_task().ctx, OnlineRLContext):
            raise UsageError("--collectors: only offline learning does without any. Ask for 1 or more.")
        if settings.collectors and len(settings.collectors) != plan.collectors:
            raise ConfigError(
                f"cluster.collectors: it has {len(settings.collectors)} entries for {plan.collectors} collectors."
            )
        if settings.preemptive_threshold is not None and settings.mode != "sync":
            raise ConfigError("cluster.preemptive_threshold: this is for cluster.mode=sync. Remove one of them.")
        if plan.learners > 1 and not all(adapt(each).can_share_updates for each in self._layout.learned_policies):
            raise UsageError("--learners: only the stock policies can split their updates. Launch with one learner.")
        for number, own in enumerate(settings.collectors):
            assert self._chief.program is not None
            try:
                self._chief.program.for_node(own, with_code=False)
            except ConfigError as error:
                raise ConfigError(f"cluster.collectors[{number}]: {error}") from None
        if settings.replay == "direct":
            edits = [
                each
                for each in self._layout.declarations(Role.LEARNER)
                if {"trajectories", "episodes"} & set(each.writes)
            ]
            if not self._layout.pushers or plan.learners > 1 or edits:
                raise ConfigError(
                    "cluster.replay: 'direct' needs a data_pusher, one learner, and no learner step that edits "
                    "what was collected. Give such a step the collector's role."
                )

    def _start(self, ctx: OnlineRLContext) -> None:
        task, chief = current_task(), self._chief
        for run in task.shared(OpenRuns).values():
            chief.backend.run_opened(str(run.path))
        if self._settings.replay == "direct":
            buffers = {id(each.holds[0]): each.holds[0] for each in self._layout.pushers}
            handles = {key: chief.backend.share_buffer(buffer) for key, buffer in buffers.items()}
            for step in (*self._layout.pushers, *self._layout.fetchers):
                step.use_buffer(handles.get(id(step.holds[0]), step.holds[0]))
            self._handles = [each.holds[0] for each in self._layout.pushers]
            for pusher in self._layout.pushers:
                pusher.runs_elsewhere = True
        chief.start_nodes(self._next_incarnation())
        for node in chief.nodes(Role.COLLECTOR):
            self._brief(node)
        if followers := chief.nodes(Role.LEARNER):
            store = host_store(chief.backend.host, chief.plan.learners)
            with TaskState(task, None).taken(ctx) as components:
                state = packed(components)
            for node in followers:
                chief.send(node, ("join", chief.backend.host, store.port, state))
            for _ in followers:  # Here, an error or a death is seen at once. In the group's set-up it would not be.
                while self._handle(*self._next()) != "joining":
                    pass
            for policy in self._layout.learned_policies[:1]:
                learners = Learners(store, chief.backend.host, 0, chief.plan.learners, policy.device)
                for each in self._layout.learned_policies:
                    adapt(each).share_updates(learners)
        self._has_started = True

    def _brief(self, node: int) -> None:
        readers = [
            each
            for each in self._layout.declarations(Role.LEARNER)
            if any("trajectories" in names or "episodes" in names for names in each.reads)
        ]
        has_statistics = any(
            (connectors := adapt(each).connectors) is not None and connectors.has_statistics
            for each in self._layout.policies
        )
        sends_rows = self._handles is None or has_statistics or len(readers) > len(self._layout.pushers)
        self._chief.send(node, ("brief", self._handles, sends_rows))

    def _gather(self, ctx: OnlineRLContext) -> None:
        chief, is_async = self._chief, self._settings.mode == "async"
        max_lag = self._settings.max_lag if is_async and self._iteration else 0
        pieces: list[Piece] = []
        threshold, lag = self._settings.preemptive_threshold, 0
        # Not in the first batch, in which a collector that is slow to start would pass for a straggler.
        enough = (
            max(1, math.floor(threshold * len(chief.nodes(Role.COLLECTOR))))
            if threshold is not None and self._iteration
            else 0
        )
        for node in chief.nodes(Role.COLLECTOR):
            if node not in self._tickets:
                self._issue(ctx, node)
        # Without overlap, or for the first batch, each collector hands in exactly one piece.
        due = {node for node, ticket in self._tickets.items() if self._iteration - ticket.iteration >= max_lag}
        while due or len(pieces) < len(chief.nodes(Role.COLLECTOR)):
            has_room = len(pieces) + len(due) < len(chief.nodes(Role.COLLECTOR))
            node = next((n for n, each in self._tickets.items() if each.piece and (n in due or has_room)), -1)
            if node < 0:
                if is_async and self._iteration:
                    self._issue_ahead(ctx, due if len(self._tickets) > 1 else self._tickets.keys())
                self._handle(*self._next())
                due &= self._tickets.keys()
                continue
            ticket = self._tickets.pop(node)
            assert ticket.piece is not None
            pieces.append(ticket.piece)
            due.discard(node)
            lag = max(lag, self._iteration - ticket.iteration)
            ctx.env_step += ticket.piece.env_steps
            ctx.env_episode += ticket.piece.env_episodes
            if is_async:
                self._issue(ctx, node)
            elif len(pieces) == enough:
                for straggler in due:
                    chief.preempt(straggler)
        self._lanes |= {piece.collector: len(piece.end_idx) for piece in pieces if piece.end_idx}
        counters = {name: getattr(ctx, name) for name in ("env_step", "env_episode")}
        for node in chief.nodes(Role.LEARNER):
            chief.send(node, ("learn", counters, pieces, self._lanes))
        merge(ctx, pieces, self._lanes)
        ctx.metrics["policy_lag"] = lag
        if not ctx.clock.has_started:
            ctx.clock.seconds += max(piece.seconds for piece in pieces)
            ctx.clock.start()
        if any(piece.finish for piece in pieces):
            current_task().finish = True

    def _keep_pace(self) -> None:
        """Offline, each learner reads the dataset itself, and collectors are given no work."""
        self._handle_arrived()
        for node in self._chief.nodes(Role.LEARNER):
            self._chief.send(node, ("learn", {}, [], {}))

    def _issue(self, ctx: OnlineRLContext, node: int) -> None:
        self._tickets[node] = self._sent_ahead.pop(node) if node in self._sent_ahead else self._sent(ctx, node)

    def _issue_ahead(self, ctx: OnlineRLContext, awaited: Set[int]) -> None:
        """The weights can't change before these have handed in, so they need not wait for their next ticket."""
        for node in awaited - self._sent_ahead.keys():
            self._sent_ahead[node] = self._sent(ctx, node)

    def _sent(self, ctx: OnlineRLContext, node: int) -> _Ticket:
        ticket = _Ticket(next(self._chief.ticket_numbers), self._iteration)
        self._weights = self._weights or weights_of(self._layout.policies)
        self._chief.send(node, ("work", self._layout.fields_of(ctx), self._weights, False, ticket.number))
        return ticket

    def _next(self) -> tuple[int, tuple[Any, ...]]:
        received = self._chief.receive()
        assert received is not None
        return received

    def _handle_arrived(self) -> None:
        while (received := self._chief.receive(wait=False)) is not None:
            self._handle(*received)

    def _handle(self, node: int, message: tuple[Any, ...]) -> str:
        if message[0] == "piece":
            if node in self._tickets and self._tickets[node].number == message[2]:  # Else it was an earlier task's.
                self._tickets[node].piece = message[1]
        elif message[0] == "scored":
            self._scoring.take_result(node, *message[1:])
        elif message[0] == "wants_finish":
            current_task().finish = True
        elif message[0] == "ended":
            raise TrainingError(f"The {self._chief.plan.name_of(node)} left its script while the learner runs on.")
        elif message[0] == "lost":
            log.warning("%s", self._chief.replace(node, message[1], self._next_incarnation()))
            had_ticket = self._tickets.pop(node, None) is not None
            self._sent_ahead.pop(node, None)
            self._scoring.forget(node)
            if node in self._chief.nodes(Role.COLLECTOR):
                self._brief(node)
                if had_ticket:
                    self._issue(cast(OnlineRLContext, current_task().ctx), node)
        return str(message[0])

    def _hear_from_learners(self) -> None:
        """Raise the error of the learner whose absence this one has just noticed, if that is what happened."""
        if self._chief.nodes(Role.LEARNER):
            time.sleep(0.5)
            while (received := self._chief.receive(wait=False)) is not None:
                if received[1][0] == "lost":
                    self._handle(*received)

    def _next_incarnation(self) -> int:
        self.incarnations += 1
        return self.incarnations - 1
