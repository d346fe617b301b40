"""The other nodes' side of the exchange: wait for node 0's order, run an iteration, and report."""

import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from middleware.exchange.merging import Piece, merge
from middleware.exchange.traffic import Layout
from middleware.exchange.weights import Weights, load_weights, unpacked
from pipeline import OnlineRLContext, Role, current_task
from pipeline.cluster.links.follower import FollowerLink
from pipeline.kernel.router import RunOver
from pipeline.policies.adapter import adapt
from pipeline.runs.checkpoints.snapshot import TaskState
from pipeline.system.seeding import derive_seed


class Follower:
    """Never finishes the task by itself: it tells node 0, which tells everyone."""

    def __init__(self, link: FollowerLink, layout: Layout) -> None:
        self._link, self._layout = link, layout
        self._pushers: list[Any] = []
        self._sends_rows = True
        self._weights: Weights | None = None
        if Role.LEARNER not in current_task().router.roles:  # The script may have seeded them alike on every node.
            random.seed(derive_seed(random.getrandbits(32), "globals"))
            np.random.seed(derive_seed(np.random.randint(2**31), "globals"))
            torch.manual_seed(derive_seed(int(torch.randint(2**31, ())), "globals"))

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        task = current_task()
        while (order := self._link.receive())[0] in ("brief", "join"):
            (self._take_brief if order[0] == "brief" else self._join_learners)(ctx, *order[1:])
        for name, value in order[1].items():
            setattr(ctx, name, value)
        if order[0] == "finish":
            raise RunOver
        if order[0] == "learn":
            if order[2]:
                merge(ctx, *order[2:])
        else:
            load_weights(self._layout.policies, order[2], self._weights)
            self._weights = order[2]
            task.finish |= order[3]
        before, began = (ctx.env_step, ctx.env_episode), time.perf_counter()
        yield
        finish, task.finish = task.finish, False
        if Role.COLLECTOR in task.router.roles:
            seconds = time.perf_counter() - began
            piece = Piece(task.router.rank, ctx.env_step - before[0], ctx.env_episode - before[1], seconds, finish)
            piece.fields = {name: getattr(ctx, name) for name in self._layout.from_collectors if hasattr(ctx, name)}
            for pusher in self._pushers:
                pusher(ctx)
            if self._sends_rows:
                piece.take_rows(ctx)
            self._link.send("piece", piece, order[4])
        elif Role.EVALUATOR in task.router.roles:
            names = ["eval_value", *self._layout.from_evaluators]
            self._link.send("scored", {name: getattr(ctx, name) for name in names if hasattr(ctx, name)}, finish)
        elif finish:
            self._link.send("wants_finish")

    def _take_brief(self, ctx: OnlineRLContext, buffers: list[Any] | None, sends_rows: bool) -> None:
        self._sends_rows, self._pushers = sends_rows, [] if buffers is None else self._layout.pushers
        for pusher, buffer in zip(self._pushers, buffers or (), strict=True):
            pusher.use_buffer(buffer)

    def _join_learners(self, ctx: OnlineRLContext, host: str, port: int, state: Any) -> None:
        from pipeline.cluster.process_groups import Learners, reach_store

        router = current_task().router
        TaskState(current_task(), None).adopt(ctx, unpacked(state))
        self._link.send("joining")
        for policy in self._layout.learned_policies[:1]:
            learners = Learners(reach_store(host, port, router.peers), host, router.rank, router.peers, policy.device)
            for each in self._layout.learned_policies:
                adapt(each).share_updates(learners)
