"""Evaluation during training."""

import copy
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from pipeline import Role, current_task, declare
from pipeline.config.validated import Config
from pipeline.data.schedules import Every
from pipeline.envs import EnvManager
from pipeline.kernel.context import LearningContext
from pipeline.kernel.declarations import Middleware
from pipeline.system.seeding import derive_seed
from pipeline.trained.evaluation import evaluate


class EvaluationListeners(list[Callable[[LearningContext, object], None]]):
    """Each is called with the context and the policy, right after an evaluation."""


@declare(role=Role.EVALUATOR, reads=["env_step", "train_iter"], writes=["eval_value", "last_eval_value"])
class interaction_evaluator(Middleware):
    """Scores the greedy policy in the first iteration, every `cfg.eval.every` env steps, and at the end.

    Finishes the task when a policy that has been trained reaches `cfg.eval.stop_value`.
    """

    def __init__(self, cfg: Config, policy: object, env: EnvManager) -> None:
        self._policy, self._env, self.policy = policy, env, policy
        self._seed = cfg.get("seed", 0)
        self._episodes = cfg.eval.episodes
        self._stop_value = cfg.eval.get("stop_value")
        self._is_on = cfg.eval.every > 0
        self._every = Every(cfg.eval.every)
        self._scored: tuple[int, int] | None = None

    def __call__(self, ctx: LearningContext) -> Iterator[None]:
        if not self._is_on:
            return
        if self._every.due(ctx.env_step) or self._scored is None:
            self._evaluate(ctx)
        yield
        if current_task().finish and self._scored != (ctx.env_step, ctx.train_iter):
            self._evaluate(ctx)

    @property
    def evaluation_env(self) -> EnvManager:
        """The envs that a step which replaces this one is given as `env`."""
        return self._env

    def is_due(self, ctx: LearningContext) -> bool:
        """For a learner that has another node evaluate, and tells this instance through `note_evaluation`."""
        return self._is_on and (self._scored is None or copy.copy(self._every).due(ctx.env_step))

    def note_evaluation(self, ctx: LearningContext) -> None:
        self._every.due(ctx.env_step)
        self._scored = (ctx.env_step, ctx.train_iter)

    def state_dict(self) -> dict[str, Any]:
        return {"schedule": self._every.state_dict(), "scored": self._scored, "envs": self._env.lasting_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._every.load_state_dict(state["schedule"])
        self._scored = state["scored"]
        self._env.load_lasting_state(state["envs"])

    def close(self) -> None:
        self._env.close()

    def _evaluate(self, ctx: LearningContext) -> None:
        self._scored = (ctx.env_step, ctx.train_iter)
        with ctx.clock.paused():
            seed = derive_seed(self._seed, f"evaluation at {self._scored}")
            ctx.eval_value = ctx.last_eval_value = fmean(evaluate(self._policy, self._env, self._episodes, seed))
            for listener in current_task().shared(EvaluationListeners):
                listener(ctx, self._policy)
        if self._stop_value is not None and ctx.train_iter > 0 and ctx.eval_value >= self._stop_value:
            current_task().finish = True
