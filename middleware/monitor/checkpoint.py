"""Checkpoints during training, at its end and when it is stopped; and going on from one."""

import math
import os
import shutil
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from middleware.monitor.evaluator import EvaluationListeners
from middleware.monitor.observer import Observer
from middleware.monitor.termination import termination_checker
from pipeline import ConfigError, Role, TrainingError, UsageError, current_task, declare
from pipeline.data.schedules import Every
from pipeline.kernel.context import LearningContext
from pipeline.kernel.errors import log
from pipeline.policies.acting import require_methods
from pipeline.policies.stock import StockPolicy
from pipeline.runs.checkpoints.encoding import encode
from pipeline.runs.checkpoints.numbered import (
    Checkpoint,
    newest_whole,
    prune_checkpoints,
    save_checkpoint,
    set_aside_after,
)
from pipeline.runs.checkpoints.snapshot import Snapshots
from pipeline.runs.directory import RunDirectory, counters_of, open_run
from pipeline.runs.json_files import DamagedError
from pipeline.runs.stop_signals import Stopped, StopRequest
from pipeline.runs.supervision import supervisor
from pipeline.trained.loading import check_same_spaces, describe_policy


class _Savers(list["CkptSaver"]):
    """Those of one task."""


@declare(role=Role.LEARNER, reads=["env_step"])
class CkptSaver(Observer):
    """Saves all the task's state at the end of an iteration: every `every` env steps, when the run ends, and after
    Ctrl-C or SIGTERM. Keeps the newest `keep`, and the policy with the best evaluation. Restores a resumed run.

    The options default to the `checkpoint` section of the policy's config. For a policy class of your
    own, they default to the final checkpoint alone, 3, and True.
    """

    runs_last = True

    def __init__(
        self,
        policy: Any,
        save_dir: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = None,
        replay: bool | None = None,
    ) -> None:
        require_methods(policy, "state_dict")
        self._policy, self._save_dir = policy, save_dir
        self._cfg = policy.cfg if isinstance(policy, StockPolicy) else None
        defaults = {"every": 0, "keep": 3} if self._cfg is None else self._cfg.checkpoint
        self._every = Every(defaults["every"] if every is None else every)
        self._keep = defaults["keep"] if keep is None else keep
        self._with_replay = bool(defaults.get("replay", True) if replay is None else replay)
        if self._keep < 1:
            raise UsageError(f"CkptSaver must keep at least 1 checkpoint, but got keep={keep}.")
        self._saved_iteration: int | None = None
        self._best = -math.inf
        self._unfinite_at_start: set[str] = set()
        self._stop: StopRequest | None = None
        self._resuming_from: Checkpoint | None = None

    def on_start(self, ctx: LearningContext) -> None:
        self._unfinite_at_start = self._unfinite(self._policy.state_dict())  # And one that can't be saved fails now.
        self._run()

    def before_run(self, ctx: LearningContext) -> None:
        task, run = current_task(), self._run()
        if self not in task.shared(_Savers):
            self._join(ctx)
        if run.request is not None:
            self._resume(ctx, run)
        if not task.place.is_skipped:
            self._stop = task.shared(StopRequest)
            self._stop.listen()

    def on_iteration_end(self, ctx: LearningContext) -> None:
        if self._every.due(ctx.env_step):
            self._save(ctx)
        if self._stop is not None and self._stop.signal is not None:
            self._save_all_and_stop(ctx, self._stop.signal)

    def on_finish(self, ctx: LearningContext) -> None:
        self._save(ctx)
        if isinstance(self._policy, StockPolicy) and self._policy.updates == 0:
            log.warning("The saved policy was never updated. Is a trainer missing from the task?")
        self._run().write_summary(ctx)
        self.close()
        if self._stop is not None and self._stop.signal is not None:
            self._save_all_and_stop(ctx, self._stop.signal)

    def close(self) -> None:
        if self._stop is not None:
            self._stop.stop_listening()

    def _run(self) -> RunDirectory:
        return open_run(self._save_dir, self._cfg)

    def _join(self, ctx: LearningContext) -> None:
        task, run = current_task(), self._run()
        task.shared(_Savers).append(self)
        task.shared(EvaluationListeners).append(self._keep_if_best)
        self._snapshots = Snapshots(task, self._policy, replay=self._with_replay)
        if run.request is None and (lasting := self._lasting_buffers()) and ctx.total_step == 0:
            with run.writing():  # A restart before the first checkpoint must not find this attempt's rows.
                save_checkpoint(run.path / "start", 0, {key: each.state_dict() for key, each in lasting.items()})

    def _lasting_buffers(self) -> dict[str, Any]:
        parts = self._snapshots.parts() if self._with_replay else {}
        return {key: part for key, part in parts.items() if getattr(part, "outlives_process", False)}

    def _policy_components(self, ctx: LearningContext) -> dict[str, Any]:
        state = self._policy.state_dict()
        if spoiled := self._unfinite(state) - self._unfinite_at_start:
            raise TrainingError(
                f"The policy's {min(spoiled)} is not finite, so it was not saved, and no checkpoint is harmed. "
                "Look for NaN or huge observations and rewards, or lower the learning rate."
            )
        described = (
            {"policy_description": describe_policy(self._policy)} if isinstance(self._policy, StockPolicy) else {}
        )
        return {"policy": state, "counters": {"total_step": ctx.total_step, **counters_of(ctx)}, **described}

    def _unfinite(self, state: Any) -> set[str]:
        """A policy class of the user's own may have a use for infinity."""
        found: dict[str, Any] = {}
        encode(state, found)
        tensors = {
            name: torch.tensor(each.copy()) if isinstance(each, np.ndarray) else each for name, each in found.items()
        }
        is_stock = isinstance(self._policy, StockPolicy)
        return {name for name, each in tensors.items() if (~each.isfinite() if is_stock else each.isnan()).any()}

    def _save(self, ctx: LearningContext) -> None:
        if self._saved_iteration == ctx.total_step:
            return
        task, run = current_task(), self._run()
        if run.request is not None:
            raise ConfigError(
                "This CkptSaver is hidden in another middleware, so it can't resume. Pass it to task.use."
            )
        if self not in task.shared(_Savers):
            self._join(ctx)
        with run.writing(), self._snapshots.taken(ctx) as state:
            place = {
                "run": task.place.run,
                "iterations": task.place.iterations,
                "finished": task.finish and not task.place.is_at_limit,
                "by_budget": _is_budget_spent(ctx),
                "metrics_bytes": run.sync_metrics(),
                "schedule": self._every.state_dict(),
            }
            save_checkpoint(run.checkpoints, ctx.env_step, self._policy_components(ctx) | state | {"place": place})
            prune_checkpoints(run.checkpoints, self._keep)
        shutil.rmtree(run.path / "start", ignore_errors=True)
        self._saved_iteration = ctx.total_step

    def _keep_if_best(self, ctx: LearningContext, policy: Any) -> None:
        """Called by the evaluator, because by the end of the iteration the weights may have moved on."""
        if policy is self._policy and ctx.eval_value > self._best:
            with (run := self._run()).writing():
                components = self._policy_components(ctx) | {"evaluation": {"eval_value": ctx.eval_value}}
                save_checkpoint(run.best, ctx.env_step, components)
                prune_checkpoints(run.best, 1)
            self._best = ctx.eval_value

    def _save_all_and_stop(self, ctx: LearningContext, signal: int) -> None:
        savers = current_task().shared(_Savers)
        for saver in savers:
            saver._save(ctx)
        advice = f" To go on:\n  {savers[0]._run().resume_command}" if supervisor.report is None else ""
        print(f"Saved at env step {ctx.env_step:,}.{advice}", file=sys.stderr)
        raise Stopped.by(signal)

    def _resume(self, ctx: LearningContext, run: RunDirectory) -> None:
        place, changed = current_task().place, run.changed_keys()
        checkpoint = self._resuming_from = self._resuming_from or newest_whole(run.checkpoints)
        if checkpoint is None:
            if (start := newest_whole(run.path / "start")) is not None:
                for key, buffer in self._lasting_buffers().items():
                    buffer.load_state_dict(start.components[key])
            print(f"{run.path} has no checkpoint yet, so it starts from the beginning.", file=sys.stderr)
            shutil.rmtree(run.best, ignore_errors=True)
            self._go_on(run, 0, 0)
            return
        components, self._resuming_from = checkpoint.components, None
        saved, env_step = components.get("place", {}), components["counters"]["env_step"]
        if saved.get("run", 0) > place.run:  # The script calls task.run several times, and this call was complete.
            if place.run == 0:
                log.warning("Calls of task.run that were complete are skipped. The code between them runs again.")
                self._snapshots.preview(ctx, components)
            place.is_skipped, self._resuming_from = True, checkpoint
            return
        if "max_env_step" in changed and self._cfg is not None and self._cfg.max_env_step < env_step:
            raise ConfigError(f"max_env_step: the run has taken {env_step:,} steps already. Give it that many or more.")
        if isinstance(self._policy, StockPolicy):
            check_same_spaces(self._policy, components["policy_description"])
        self._snapshots.restore(ctx, components)
        self._every.load_state_dict(saved.get("schedule", env_step))
        self._saved_iteration = ctx.total_step
        place.iterations = saved.get("iterations", ctx.total_step + 1)
        only_watching_changed = all(key.partition(".")[0] in ("log", "profile") for key in changed)
        was_stopped_early = not saved.get("by_budget", True) and only_watching_changed
        place.is_over = saved.get("finished", True) and (_is_budget_spent(ctx) or was_stopped_early)
        set_aside_after(run.checkpoints, checkpoint.path)
        notes = [f"Resuming from {checkpoint.path}, at env step {env_step:,}."]
        notes += ["The save after it was cut off."] * any(run.checkpoints.glob(".*.partial"))
        notes += [f"Changed: {', '.join(changed)}."] * bool(changed)
        notes += ["The run is complete; to go on, raise max_env_step."] * place.is_over
        print(*notes, file=sys.stderr)
        self._go_on(run, saved.get("metrics_bytes"), env_step)

    def _go_on(self, run: RunDirectory, metrics_bytes: int | None, env_step: int) -> None:
        run.rewind(metrics_bytes, env_step)
        with suppress(DamagedError):  # The next evaluation replaces it.
            if (best := newest_whole(run.best)) is not None:
                self._best = best.components["evaluation"]["eval_value"]


def _is_budget_spent(ctx: LearningContext) -> bool:
    return any(isinstance(each, termination_checker) and each.is_reached(ctx) for each in current_task().members)
