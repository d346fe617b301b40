"""Evaluation during training."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any, cast

from middleware.monitor.logger import online_logger
from middleware.monitor.postponed_evaluations import PostponedEvaluation, PostponingEvaluators, StopDeadline
from middleware.monitor.training_envs import TrainingEnvs
from pipeline import OnlineRLContext, Role, current_task, declare
from pipeline.config.validated import Config
from pipeline.data.schedules import Every
from pipeline.envs import EnvManager
from pipeline.kernel.chain import EndIteration
from pipeline.kernel.context import LearningContext
from pipeline.kernel.declarations import Middleware
from pipeline.policies.adapter import adapt
from pipeline.runs.directory import counters_of
from pipeline.runs.stop_signals import Stopped, StopRequest
from pipeline.system.seeding import derive_seed
from pipeline.trained.evaluation import EvaluationCut, evaluate


class EvaluationListeners(list[Callable[[LearningContext, object], None]]):
    """Each is called with the context and the policy, right after an evaluation."""


@declare(role=Role.EVALUATOR, reads=["env_step", "train_iter"], writes=["eval_value", "last_eval_value"])
class interaction_evaluator(Middleware):
    """Scores the greedy policy in the first iteration, every `cfg.eval.every` env steps, and at the end.

    Finishes the task when a policy that has been trained reaches `cfg.eval.stop_value`. If it comes before the
    learner, it then ends the iteration too, so that the run keeps the weights that it has scored.
    """

    def __init__(self, cfg: Config, policy: object, env: EnvManager) -> None:
        self._policy, self._env, self.policy = policy, env, policy
        self._seed = cfg.get("seed", 0)
        self._episodes = cfg.eval.episodes
        self._fallback_limit = cfg.eval.get("max_episode_steps")
        self._stop_value = cfg.eval.get("stop_value")
        self._is_on = cfg.eval.every > 0
        self._every = Every(cfg.eval.every)
        self._scored: tuple[int, int] | None = None
        self._precedes_learner = False
        self._postponed: list[PostponedEvaluation] = []
        self._env_state_before: list[Any] = []  # From before the latest evaluation, in case that is postponed.

    def __call__(self, ctx: LearningContext) -> Iterator[None]:
        if not self._is_on:
            return
        if self._every.due(ctx.env_step) or self._scored is None:
            has_reached_goal = self._evaluate_or_postpone(ctx)
            # Middleware on other threads, and other learners, have begun this iteration's update.
            if has_reached_goal and self._precedes_learner and _trains_in_this_thread_alone():
                raise EndIteration
        train_iter = ctx.train_iter
        yield
        self._precedes_learner |= ctx.train_iter != train_iter
        if current_task().finish and self._scored != (ctx.env_step, ctx.train_iter):
            self._evaluate_or_postpone(ctx)

    @property
    def evaluation_env(self) -> EnvManager:
        """The envs that a step which replaces this one is given as `env`."""
        return self._env

    def on_start(self, ctx: LearningContext) -> None:
        current_task().adopt(_AfterRestoring(self._catch_up))  # Adopted last, so it comes after every saver.

    def is_due(self, ctx: LearningContext) -> bool:
        """For a learner that has another node evaluate, and tells this instance through `note_evaluation`."""
        return self._is_on and (self._scored is None or copy.copy(self._every).due(ctx.env_step))

    def note_evaluation(self, ctx: LearningContext) -> None:
        self._every.due(ctx.env_step)
        self._scored = (ctx.env_step, ctx.train_iter)

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedule": self._every.state_dict(),
            "scored": self._scored,
            "envs": self._env_state_before if self._postponed else self._env.lasting_state(),
            "precedes_learner": self._precedes_learner,
            "postponed": self._postponed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._every.load_state_dict(state["schedule"])
        self._scored, self._precedes_learner = state["scored"], state.get("precedes_learner", False)
        self._env.load_lasting_state(state["envs"])
        self._postponed = list(state.get("postponed", ()))
        if self._postponed:
            current_task().shared(PostponingEvaluators).add(self)

    def close(self) -> None:
        self._env.close()

    def _evaluate_or_postpone(self, ctx: LearningContext) -> bool:
        """Return whether the policy has reached the stop value."""
        task, policy = current_task(), adapt(self._policy)
        self._scored = (ctx.env_step, ctx.train_iter)
        if not (hasattr(self._policy, "load_state_dict") or policy.cfg is not None):  # Its weights can't be kept.
            return self._evaluate(ctx, None)
        if not self._postponed:
            self._env_state_before = self._env.lasting_state()
            try:
                return self._evaluate(ctx, StopDeadline().has_passed)
            except EvaluationCut:
                task.shared(PostponingEvaluators).add(self)
        state, envs = copy.deepcopy(policy.state_dict()), task.shared(TrainingEnvs).record(self._policy)
        self._postponed.append(PostponedEvaluation(counters=counters_of(ctx), policy=state, training_envs=envs))
        return False

    def _evaluate(self, ctx: LearningContext, must_stop: Callable[[], bool] | None) -> bool:
        task = current_task()
        with ctx.clock.paused():
            if not self._env.is_collected_from:  # Such envs are refused below.
                self._env.use_statistics(partial(task.shared(TrainingEnvs).statistics, self._policy))
                self._env.fallback_limit = self._env.fallback_limit or self._fallback_limit
            seed = derive_seed(self._seed, f"evaluation at {(ctx.env_step, ctx.train_iter)}")
            returns = evaluate(self._policy, self._env, self._episodes, seed, must_stop=must_stop)
            ctx.eval_value = ctx.last_eval_value = fmean(returns)
            for listener in task.shared(EvaluationListeners):
                listener(ctx, self._policy)
        has_reached_goal = self._stop_value is not None and ctx.train_iter > 0 and ctx.eval_value >= self._stop_value
        if has_reached_goal:
            task.finish = True
        return has_reached_goal

    def _catch_up(self, ctx: LearningContext) -> None:
        """Make up for the evaluations that the checkpoint has postponed, and have the held line logged."""
        if not self._postponed:
            return
        task, policy = current_task(), adapt(self._policy)
        state, counters = copy.deepcopy(policy.state_dict()), counters_of(ctx)
        for postponed in self._postponed:
            policy.load_state_dict(postponed["policy"])
            _set_counters(ctx, postponed["counters"])
            try:
                with task.shared(TrainingEnvs).fixed_at(postponed["training_envs"]):
                    if self._evaluate(ctx, StopDeadline().has_passed):
                        break  # The run ends with these weights.
            except EvaluationCut:  # The checkpoint still has all that there is to save.
                raise Stopped.by(task.shared(StopRequest).signal or 0) from None
        else:
            policy.load_state_dict(state)
            _set_counters(ctx, counters)
        self._postponed = []
        task.shared(PostponingEvaluators).discard(self)
        for part in task.adopted:
            if isinstance(part, online_logger):
                part.on_iteration_end(cast(OnlineRLContext, ctx))


class _AfterRestoring:
    """Carries a `before_run` hook, and is in no list of middleware."""

    def __init__(self, hook: Callable[[LearningContext], None]) -> None:
        self.before_run = hook

    def __call__(self, ctx: LearningContext) -> None:
        pass


def _set_counters(ctx: LearningContext, counters: dict[str, int]) -> None:
    for name, count in counters.items():
        setattr(ctx, name, count)


def _trains_in_this_thread_alone() -> bool:
    return not current_task().async_mode and current_task().router.peers == 1
