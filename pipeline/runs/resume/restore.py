"""Puts a started task back where its run's newest whole checkpoint left it."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from pipeline.kernel.context import LearningContext
from pipeline.kernel.errors import ConfigError, TrainingError, UsageError, log
from pipeline.kernel.invocation import current_invocation
from pipeline.kernel.task import current_task
from pipeline.runs.checkpoints.numbered import Checkpoint, newest_whole, save_checkpoint, set_aside_after
from pipeline.runs.checkpoints.task_state import TaskState
from pipeline.runs.directory import RunDirectory
from pipeline.runs.json_files import as_stored, read_json
from pipeline.runs.origin import Origin
from pipeline.runs.resume.code_changes import CodeChanges
from pipeline.runs.resume.config_changes import changed_keys, flattened, is_same_value
from pipeline.runs.versions import package_versions


class SavedPosition(TypedDict, total=False):
    """The checkpoint component `place`. The earliest checkpoints of format 1 lack it."""

    run: int  # The number of the call of `task.run`.
    iterations: int
    finished: bool
    by_budget: bool  # It finished by reaching its budget, and not by a score or a middleware's wish.
    metrics_bytes: int
    schedule: int  # The state of the saver's interval.


class Restorer:
    """Carries out the resume request of one run directory."""

    def __init__(self, run: RunDirectory, state: TaskState, is_budget_spent: Callable[[LearningContext], bool]) -> None:
        self._run, self._state, self._is_budget_spent = run, state, is_budget_spent
        self._for_a_later_call: Checkpoint | None = None

    def position(self, ctx: LearningContext, schedule: int) -> SavedPosition:
        """Describe where the task is, for a checkpoint that is being saved."""
        task = current_task()
        return SavedPosition(
            run=task.position.run,
            iterations=task.position.iterations,
            finished=task.finish and not task.position.is_at_limit,
            by_budget=self._is_budget_spent(ctx),
            metrics_bytes=self._run.sync_metrics(),
            schedule=schedule,
        )

    def save_start(self) -> None:
        """Record the buffers that outlive the process, so that a restart before the first checkpoint can reset them."""
        if buffers := self._state.buffers_on_disk():
            with self._run.writing():
                save_checkpoint(self._run.start, 0, {key: each.state_dict() for key, each in buffers.items()})

    def restore(self, ctx: LearningContext, check: Callable[[dict[str, Any], list[str]], None]) -> SavedPosition | None:
        """Restore the task, and return the saved position; or None if it starts anew or skips this call of `run`.

        `check` is given the checkpoint's components and the changed config keys first, and may refuse them.
        """
        run, position, changed = self._run, current_task().position, self._changed_keys()
        code_changes = CodeChanges(run)
        checkpoint, self._for_a_later_call = self._for_a_later_call or newest_whole(run.checkpoints), None
        if checkpoint is None:
            self._start_anew()
            return None
        components = checkpoint.components
        env_step = components["counters"]["env_step"]
        saved: SavedPosition = {"schedule": env_step, **components.get("place", {})}  # type: ignore[typeddict-item]
        if saved.get("run", 0) > position.run:  # The script calls task.run several times, and this call was complete.
            if position.run == 0:
                log.warning("Calls of task.run that were complete are skipped. The code between them runs again.")
                with _explaining_misfits(code_changes):
                    self._state.restore_policy_and_context(ctx, components)
            position.is_skipped, self._for_a_later_call = True, checkpoint
            return None
        check(components, changed)
        with _explaining_misfits(code_changes):
            self._state.restore(ctx, components)
        position.iterations = saved.get("iterations", ctx.total_step + 1)
        only_logging_changed = all(key.partition(".")[0] in ("log", "profile") for key in changed)
        was_stopped_early = not saved.get("by_budget", True) and only_logging_changed
        position.is_over = saved.get("finished", True) and (self._is_budget_spent(ctx) or was_stopped_early)
        with run.writing():
            set_aside_after(run.checkpoints, checkpoint.path)
        notes = [f"Resuming from {checkpoint.path}, at env step {env_step:,}."]
        notes += ["The save after it was cut off."] * any(run.checkpoints.glob(".*.partial"))
        notes += [f"Changed: {', '.join(changed)}."] * bool(changed)
        notes += ["The run is complete; to go on, raise max_env_step."] * position.is_over
        if position.is_over or not current_invocation().is_agent:
            print(*notes, file=sys.stderr)
        code_changes.report(changed, env_step)
        self._rewind(saved.get("metrics_bytes"), env_step)
        return saved

    def _start_anew(self) -> None:
        if (start := newest_whole(self._run.start)) is not None:
            for key, buffer in self._state.buffers_on_disk().items():
                buffer.load_state_dict(start.components[key])
        print(f"{self._run.path} has no checkpoint yet, so it starts from the beginning.", file=sys.stderr)
        shutil.rmtree(self._run.best, ignore_errors=True)
        self._rewind(0, 0)

    def _rewind(self, metrics_bytes: int | None, env_step: int) -> None:
        self._run.rewind(metrics_bytes, env_step)
        then, now = Origin.read(self._run.path).versions, package_versions(self._run.cfg)
        if changed := [f"{name} {old} (now {now[name]})" for name, old in then.items() if now.get(name, old) != old]:
            log.warning("The run began with %s, so its bits may differ from an unbroken run's.", ", ".join(changed))

    def _changed_keys(self) -> list[str]:
        """List the config keys that this resume changes, and refuse those that can't change."""
        request, cfg = self._run.request, self._run.cfg
        assert request is not None
        if cfg is None:
            return list(request.overridden)
        now = dict(flattened(as_stored(cfg)))
        for key, value in request.overridden.items():
            if not is_same_value(now.get(key, value), value):
                raise ConfigError(f"{key}: the script sets it to {now[key]!r} after load_config. Change it there.")
        return changed_keys(read_json(self._run.path / "config.json"), cfg)


@contextmanager
def _explaining_misfits(changes: CodeChanges) -> Iterator[None]:
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except (RuntimeError, ValueError, LookupError) as error:  # What torch, NumPy and dicts raise for another layout.
        raise changes.misfit(error) from error
