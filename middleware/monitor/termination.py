"""Middleware that follow the run's counters."""

import math
from typing import Any

from pipeline import ConfigError, OnlineRLContext, Role, current_task, declare
from pipeline.data.schedules import make_schedule
from pipeline.kernel.context import LearningContext
from pipeline.kernel.wiring import Middleware


@declare(role=Role.COLLECTOR, reads=["env_step"], writes=["collect_kwargs"])
class eps_greedy_handler(Middleware):
    """Sets `ctx.collect_kwargs["eps"]` from the schedule `cfg.policy.eps`."""

    def __init__(self, cfg: Any) -> None:
        if "eps" not in cfg.policy:
            raise ConfigError("policy.eps: this config has no epsilon schedule. Leave eps_greedy_handler out.")
        self._eps = make_schedule(cfg.policy.eps)

    def __call__(self, ctx: OnlineRLContext) -> None:
        ctx.collect_kwargs["eps"] = ctx.metrics["eps"] = self._eps(ctx.env_step)


@declare(role=Role.ALL, reads=["env_step", "train_iter"])
class termination_checker(Middleware):
    """Finishes the task once either counter has reached its limit."""

    holds = ()  # Makes it one of `task.members`, where a resumed run asks it whether anything is left to do.

    def __init__(self, max_env_step: int | None = None, max_train_iter: int | None = None) -> None:
        self._max_env_step = math.inf if max_env_step is None else max_env_step
        self._max_train_iter = math.inf if max_train_iter is None else max_train_iter

    def __call__(self, ctx: LearningContext) -> None:
        if self.is_reached(ctx):
            current_task().finish = True

    def is_reached(self, ctx: LearningContext) -> bool:
        return ctx.env_step >= self._max_env_step or ctx.train_iter >= self._max_train_iter
