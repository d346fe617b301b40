"""Node 0's side of evaluation on other nodes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from middleware.exchange.traffic import Layout
from middleware.exchange.weights import Weights, load_weights, weights_of
from middleware.monitor.evaluator import EvaluationListeners, interaction_evaluator
from pipeline import OnlineRLContext, Role, current_task
from pipeline.cluster.links.leader import LeaderLink


class _Version(NamedTuple):
    env_step: int
    train_iter: int
    weights: Weights


class RemoteScoring:
    def __init__(self, chief: LeaderLink, layout: Layout) -> None:
        self._chief, self._layout, self._steps = chief, layout, layout.steps[Role.EVALUATOR]
        self._under_way: dict[int, _Version] = {}
        self._scored: list[tuple[_Version, dict[str, Any]]] = []
        self._last_sent: object = None

    def after_iteration(self, ctx: OnlineRLContext, handle_next_message: Callable[[], Any]) -> None:
        """Send the weights if they are due and a node is free. The run's last ones are waited for."""
        self._send_if_due(ctx)
        while current_task().finish and self._under_way:
            with ctx.clock.paused():
                handle_next_message()
            self._send_if_due(ctx)
        for version, fields in sorted(self._scored, key=lambda each: each[0].env_step):
            score, metrics = fields.pop("eval_value"), fields.pop("metrics")
            for name, value in fields.items():
                setattr(ctx, name, value)
            if metrics or score != -math.inf:
                ctx.metrics |= metrics | {"eval_train_iter": version.train_iter, "eval_env_step": version.env_step}
            if score != -math.inf:
                ctx.eval_value = ctx.last_eval_value = score
                self._tell_listeners(ctx, version.weights)
        self._scored.clear()

    def take_result(self, node: int, fields: dict[str, Any], finish: bool) -> None:
        self._scored.append((self._under_way.pop(node), fields))
        current_task().finish |= finish

    def forget(self, node: int) -> None:
        if self._under_way.pop(node, None) is not None:
            self._last_sent = None

    def _send_if_due(self, ctx: OnlineRLContext) -> None:
        idle = [node for node in self._chief.nodes(Role.EVALUATOR) if node not in self._under_way]
        stock = [each for each in self._steps if isinstance(each, interaction_evaluator)]
        finish, now = current_task().finish, (ctx.env_step, ctx.train_iter)
        # Only a stock evaluator says when it is due.
        is_due = finish or not stock or len(stock) < len(self._steps) or any(each.is_due(ctx) for each in stock)
        if idle and is_due and self._last_sent != now:
            for each in stock:
                each.note_evaluation(ctx)
            version = self._under_way[idle[0]] = _Version(*now, weights_of(self._layout.policies))
            self._chief.send(idle[0], ("work", self._layout.fields_of(ctx), version.weights, finish, None))
            self._last_sent = now

    def _tell_listeners(self, ctx: OnlineRLContext, weights: Weights) -> None:
        """With the scored weights in place, so that the best checkpoint holds those."""
        policies = self._layout.policies
        present = weights_of(policies)
        load_weights(policies, weights)
        for listener in current_task().shared(EvaluationListeners):
            for policy in policies:
                listener(ctx, policy)
        load_weights(policies, present)
