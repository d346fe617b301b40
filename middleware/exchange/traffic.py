"""Reads off a task's whole list what must travel between its nodes."""

from collections.abc import Sequence
from typing import Any

from middleware.learn.replay import data_pusher, offpolicy_data_fetcher
from pipeline import Role, Task, WiringError
from pipeline.cluster.links.leader import COUNTERS
from pipeline.kernel.declarations import Declaration, declaration_of, policy_of, role_of, walk
from pipeline.kernel.wiring import summarize
from pipeline.policies.adapter import StandIn, resolve_policy

# These belong to one step of one node, or travel in a way of their own.
_NOT_AS_FIELDS = {
    *("obs", "action", "inference_output", "collect_kwargs"),
    *("trajectories", "trajectory_end_idx", "episodes", "final_obs", *COUNTERS),
}


class Layout:
    def __init__(self, task: Task, models: list[Any], fields: list[str]) -> None:
        self.steps: dict[Any, list[Any]] = {role: [] for role in Role}
        for step in task.middleware:
            self.steps.setdefault(role_of(step), []).extend(walk(step))
        learned = self._policies(Role.LEARNER)
        acting = self._policies(Role.COLLECTOR) | self._policies(Role.EVALUATOR)
        # A script may leave the other role's steps out, or build the acting policy apart from the one that learns.
        sends_learned = task.router.node_id == 0 and learned and learned.keys().isdisjoint(acting)
        self.policies = list(({id(model): model for model in models} | (learned if sends_learned else acting)).values())
        self.learned_policies = list(learned.values())
        self.from_collectors, self.from_evaluators = (
            self._written(role, fields) for role in (Role.COLLECTOR, Role.EVALUATOR)
        )
        learners_write = {name for each in self.declarations(Role.LEARNER) for name in each.writes} - _NOT_AS_FIELDS
        read = [
            name
            for role in (Role.COLLECTOR, Role.EVALUATOR)
            for each in self.declarations(role)
            for names in each.reads
            for name in names
        ]
        self.from_learner = [*COUNTERS, *(name for name in read if name in learners_write)]
        self.pushers = [step for step in self.steps[Role.LEARNER] if isinstance(step, data_pusher)]
        self.fetchers = [step for step in self.steps[Role.LEARNER] if isinstance(step, offpolicy_data_fetcher)]

    def fields_of(self, ctx: Any) -> dict[str, Any]:
        """What goes from the learner with each order."""
        return {name: getattr(ctx, name) for name in self.from_learner if hasattr(ctx, name)}

    def declarations(self, role: Role) -> list[Declaration]:
        found = (declaration_of(step) for step in self.steps[role])
        return [each for each in found if each is not None]

    def _written(self, role: Role, more: list[str]) -> list[str]:
        written = [name for each in self.declarations(role) for name in each.writes]
        return [name for name in dict.fromkeys([*written, "metrics", *more]) if name not in _NOT_AS_FIELDS]

    def _policies(self, role: Role) -> dict[int, Any]:
        policies = [resolve_policy(policy_of(step)) for step in self.steps[role]]
        return {id(each): each for each in policies if each is not None and not isinstance(each, StandIn)}


def check_crossings(steps: Sequence[Any]) -> None:
    """Refuse fields that would reach a step in one process, but not from one node to another."""
    last_collector = max((at for at, step in enumerate(steps) if role_of(step) is Role.COLLECTOR), default=-1)
    collectors_read = {name for step in steps if role_of(step) is Role.COLLECTOR for name in summarize(step).reads}
    for at, step in enumerate(steps):
        if role_of(step) is not Role.LEARNER:
            continue
        own = summarize(step)
        if fields := set(own.reads) & {"obs", "action", "inference_output"}:
            raise WiringError(
                f"{own.name} (step {at + 1}) reads ctx.{min(fields)}, which belongs to one step of one collector. "
                "Give it the collector's role, or read that column of ctx.trajectories."
            )
        if at < last_collector and (fields := set(own.writes) & collectors_read - set(COUNTERS)):
            raise WiringError(
                f"{own.name} (step {at + 1}) writes ctx.{min(fields)} for a collector, but a learner's steps run after "
                "the collectors'. Give it the collector's role, or put it after them and keep the field."
            )
