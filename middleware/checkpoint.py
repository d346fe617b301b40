"""Checkpoints during training and at its end."""

import os
from typing import Any

from middleware.observer import Observer
from pipeline import Role, UsageError, declare
from pipeline.acting import require_methods
from pipeline.context import LearningContext
from pipeline.errors import log
from pipeline.policies.base import Policy
from pipeline.runs.checkpoints import prune_checkpoints, save_checkpoint
from pipeline.runs.directory import RunDirectory, counters_of, open_run
from pipeline.runs.encoding import encode
from pipeline.schedules import Every
from pipeline.trained import describe_policy


@declare(role=Role.LEARNER, reads=["env_step"])
class CkptSaver(Observer):
    """Saves at the end of an iteration, every `every` env steps and when the run ends; keeps the newest `keep`.

    Both default to the `checkpoint` section of the policy's config. For a policy class of your
    own, they default to the final checkpoint alone and 3.
    """

    def __init__(
        self, policy: Any, save_dir: str | os.PathLike[str], *, every: int | None = None, keep: int | None = None
    ) -> None:
        require_methods(policy, "state_dict")
        self._policy, self._save_dir = policy, save_dir
        self._cfg = policy.cfg if isinstance(policy, Policy) else None
        defaults = {"every": 0, "keep": 3} if self._cfg is None else self._cfg.checkpoint
        self._every = Every(defaults["every"] if every is None else every)
        self._keep = defaults["keep"] if keep is None else keep
        if self._keep < 1:
            raise UsageError(f"CkptSaver must keep at least 1 checkpoint, but got keep={keep}.")
        self._saved_iteration: int | None = None

    def on_start(self, ctx: LearningContext) -> None:
        encode(self._policy.state_dict(), {})  # A state that can't be saved should fail now, not at the end.
        self._run()

    def on_iteration_end(self, ctx: LearningContext) -> None:
        if self._every.due(ctx.env_step):
            self._save(ctx)

    def on_finish(self, ctx: LearningContext) -> None:
        if self._saved_iteration != ctx.total_step:
            self._save(ctx)
        if isinstance(self._policy, Policy) and self._policy.updates == 0:
            log.warning("The saved policy was never updated. Is a trainer missing from the task?")
        self._run().write_summary(ctx)

    def _run(self) -> RunDirectory:
        return open_run(self._save_dir, self._cfg)

    def _save(self, ctx: LearningContext) -> None:
        run = self._run()
        components = {
            "policy": self._policy.state_dict(),
            "counters": {"total_step": ctx.total_step, **counters_of(ctx)},
        }
        if isinstance(self._policy, Policy):
            components["policy_description"] = describe_policy(self._policy)
        save_checkpoint(run.checkpoints, ctx.env_step, components)
        prune_checkpoints(run.checkpoints, self._keep)
        self._saved_iteration = ctx.total_step
