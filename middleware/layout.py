"""Reads off a task's whole list what must travel between its nodes."""

import copy
from typing import Any

from middleware.buffer import data_pusher, offpolicy_data_fetcher
from pipeline import Role, Task
from pipeline.wiring import Declaration, role_of, walk

COUNTERS = ("env_step", "env_episode", "train_iter", "last_eval_value")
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
        shared = {key: policy for key, policy in learned.items() if key in acting}
        self.policies = list(({id(model): model for model in models} | shared).values())
        self.learned_policies = list(learned.values())
        written = [name for each in self.declarations(Role.COLLECTOR) for name in each.writes]
        self.from_collectors = [
            name for name in dict.fromkeys([*written, "metrics", *fields]) if name not in _NOT_AS_FIELDS
        ]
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
        return copy.deepcopy({name: getattr(ctx, name) for name in self.from_learner if hasattr(ctx, name)})

    def declarations(self, role: Role) -> list[Declaration]:
        found = (getattr(step, "declaration", None) for step in self.steps[role])
        return [each for each in found if isinstance(each, Declaration)]

    def _policies(self, role: Role) -> dict[int, Any]:
        return {id(step.policy): step.policy for step in self.steps[role] if getattr(step, "policy", None) is not None}
