"""The leader's side of evaluation on other nodes, for `rlpipe launch --evaluators`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from middleware.exchange.messages import Evaluate, EvaluationResult
from middleware.exchange.traffic_plan import Traffic, read_fields
from middleware.exchange.weights import Weights, load_weights, weights_of
from middleware.monitor.evaluator import EvaluationListeners, interaction_evaluator
from middleware.monitor.training_envs import TrainingEnvs
from pipeline import Role, current_task
from pipeline.cluster.links.leader import LeaderLink
from pipeline.kernel.context import LearningContext
from pipeline.runs.env_record import EnvRecord


class _PolicyVersion(NamedTuple):
    env_step: int
    train_iter: int
    weights: Weights
    training_envs: EnvRecord


class RemoteEvaluation:
    """Sends weights to idle evaluators, and writes their results into the leader's context as they come back."""

    def __init__(self, link: LeaderLink, traffic: Traffic) -> None:
        self._link, self._traffic = link, traffic
        self._under_way: dict[int, _PolicyVersion] = {}  # By node.
        self._results: list[tuple[_PolicyVersion, EvaluationResult]] = []
        self._last_sent: tuple[int, int] | None = None  # Its env step and update count.

    def after_iteration(self, ctx: LearningContext, handle_next_report: Callable[[], object]) -> None:
        """Send the weights if they are due and a node is free. The run's last evaluations are waited for."""
        self._send_if_due(ctx)
        while current_task().finish and self._under_way:
            with ctx.clock.paused():
                handle_next_report()
            self._send_if_due(ctx)
        for version, result in sorted(self._results, key=lambda each: each[0].env_step):
            self._write_result(ctx, version, result)
        self._results.clear()

    def take(self, node: int, result: EvaluationResult) -> None:
        self._results.append((self._under_way.pop(node), result))
        current_task().finish |= result.finish

    def forget(self, node: int) -> None:
        """Give up a lost node's evaluation, so that the same weights may be sent again."""
        if self._under_way.pop(node, None) is not None:
            self._last_sent = None

    def _send_if_due(self, ctx: LearningContext) -> None:
        idle = [node for node in self._link.followers(Role.EVALUATOR) if node not in self._under_way]
        steps = self._traffic.steps[Role.EVALUATOR]
        stock = [each for each in steps if isinstance(each, interaction_evaluator)]
        finish, now = current_task().finish, (ctx.env_step, ctx.train_iter)
        # Only a stock evaluator says when it is due.
        is_due = finish or not stock or len(stock) < len(steps) or any(each.is_due(ctx) for each in stock)
        if idle and is_due and self._last_sent != now:
            for each in stock:
                each.note_evaluation(ctx)
            weights, envs = weights_of(self._traffic.sent_policies), current_task().shared(TrainingEnvs).record()
            self._under_way[idle[0]] = _PolicyVersion(*now, weights, envs)
            self._link.send(idle[0], Evaluate(read_fields(ctx, self._traffic.learner_fields), weights, finish, envs))
            self._last_sent = now

    def _write_result(self, ctx: LearningContext, version: _PolicyVersion, result: EvaluationResult) -> None:
        score, metrics = result.fields.pop("eval_value"), result.fields.pop("metrics")
        for name, value in result.fields.items():
            setattr(ctx, name, value)
        if metrics or score != -math.inf:
            ctx.metrics |= metrics | {"eval_train_iter": version.train_iter, "eval_env_step": version.env_step}
        if score != -math.inf:
            ctx.eval_value = ctx.last_eval_value = score
            with current_task().shared(TrainingEnvs).fixed_at(version.training_envs):
                self._call_listeners(ctx, version.weights)

    def _call_listeners(self, ctx: LearningContext, weights: Weights) -> None:
        """Put the scored weights in place during the calls, so that the best checkpoint holds those."""
        policies = self._traffic.sent_policies
        present = weights_of(policies)
        load_weights(policies, weights)
        for listener in current_task().shared(EvaluationListeners):
            for policy in policies:
                listener(ctx, policy)
        load_weights(policies, present)
