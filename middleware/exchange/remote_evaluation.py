"""The leader's side of evaluation on other nodes, for `rlpipe launch --evaluators`."""

import math
import time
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
from pipeline.runs.stop_signals import StopRequest

_POLL_SECONDS = 0.01


class _PolicyVersion(NamedTuple):
    env_step: int
    train_iter: int
    weights: Weights
    training_envs: EnvRecord
    is_last: bool


class RemoteEvaluation:
    """Sends weights to idle evaluators, and writes their results into the leader's context as they come back."""

    def __init__(self, link: LeaderLink, traffic: Traffic) -> None:
        self._link, self._traffic = link, traffic
        self._under_way: dict[int, _PolicyVersion] = {}  # By node.
        self._results: list[tuple[_PolicyVersion, EvaluationResult]] = []
        self._last_sent: tuple[int, int] | None = None  # Its env step and update count.

    def after_iteration(self, ctx: LearningContext, handle_arrived_reports: Callable[[], object]) -> None:
        """Send the weights if they are due and a node is free. The run's last evaluations are waited for."""
        task = current_task()
        self._send_if_due(ctx)
        while task.finish and self._under_way:
            if task.shared(StopRequest).signal is not None or self._link.stop_signal is not None:
                task.finish = False  # So the resumed run takes one more iteration, and ends with an evaluation.
                break
            with ctx.clock.paused():
                time.sleep(_POLL_SECONDS)
                handle_arrived_reports()
            self._send_if_due(ctx)
        for version, result in sorted(self._results, key=lambda each: each[0].env_step):
            has_reached_goal = self._has_reached_goal(version, result)
            self._write_result(ctx, version, result)
            if has_reached_goal:  # Training has gone on meanwhile, but the run is to end with the scored weights.
                load_weights(self._traffic.sent_policies, version.weights)
                task.shared(TrainingEnvs).assume(version.training_envs)
                task.finish = True
                break
        self._results.clear()

    def _has_reached_goal(self, version: _PolicyVersion, result: EvaluationResult) -> bool:
        # Other learners would keep their later weights.
        is_alone = not self._link.followers(Role.LEARNER)
        return result.finish and not version.is_last and result.fields["eval_value"] != -math.inf and is_alone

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
        if (
            idle
            and is_due
            and self._last_sent != now
            and not any(self._has_reached_goal(*each) for each in self._results)
        ):
            for each in stock:
                each.note_evaluation(ctx)
            weights, envs = weights_of(self._traffic.sent_policies), current_task().shared(TrainingEnvs).record()
            self._under_way[idle[0]] = _PolicyVersion(*now, weights, envs, finish)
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
