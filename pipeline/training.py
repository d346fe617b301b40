"""Runs the recipe that a config names, or the script or recipe that a stored run was started by."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from pipeline.config.loading import is_loaded, load_config
from pipeline.config.overrides import Overrides
from pipeline.config.schema.common import Family
from pipeline.config.validated import Config, family_of
from pipeline.kernel.context import LearningContext, OfflineRLContext, OnlineRLContext
from pipeline.kernel.errors import ConfigError
from pipeline.kernel.invocation import current_invocation
from pipeline.kernel.task import Task, task
from pipeline.runs.directory import OpenRuns, summary_of
from pipeline.runs.entry_point import EntryPoint, ScriptEntry
from pipeline.runs.env_registration import require_same_env, rerun_config_file
from pipeline.runs.origin import Origin, StartedByRecipe
from pipeline.runs.places import settle
from pipeline.runs.resume.restart import restarted
from pipeline.system.imports import import_object, run_script
from pipeline.system.profiling import profile
from pipeline.system.seeding import derive_seed, seeded_globals


@contextmanager
def composed(cfg: Config) -> Iterator[Task]:
    """Yield the default task, started and filled with the middleware of `cfg.recipe`, as `cfg.middleware` edits it."""
    import torch  # noqa: F401  # seeded_globals seeds torch only if it is loaded.

    # These load torch, which a follower must not do at its start.
    from pipeline.policies.paths import describe_paths
    from pipeline.recipe_edits.apply import apply_edits

    for load in current_invocation().config_loads:
        if load.result is cfg and load.like_run and (then := Origin.read(Path(load.like_run)).registration_for(cfg)):
            require_same_env(then, cfg)
    recipe = import_object(cfg.recipe, "recipe")
    try:
        inspect.signature(recipe).bind(cfg)
    except TypeError as error:
        raise ConfigError(f"recipe: {cfg.recipe} must be a function of one argument, the config ({error}).") from None
    ctx = OfflineRLContext() if family_of(cfg) is Family.OFFLINE else OnlineRLContext()
    with seeded_globals(derive_seed(cfg.seed, "globals")), task.start(ctx=ctx):
        task.shared(StartedByRecipe).is_set = True
        settle(cfg.run_dir)  # Before an env can change the working directory.
        recipe(cfg)
        if not task.middleware:
            raise ConfigError(f"recipe: {cfg.recipe} added no middleware. It must call task.use(...).")
        apply_edits(task, cfg)
        if cfg.get("profile"):
            profile(task, partial(describe_paths, has_run=True))
        yield task


def train(cfg: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> dict[str, Any]:
    """Train as `rlpipe train` does, and return what summary.json holds.

    Args:
        cfg: A shipped config's name, the path of a `.py` file, a dict, or a result of `load_config`. The last is
            used as it is, unless there are overrides; its schedules then keep the lengths that they were given.
        overrides: A list of "dotted.key=value" strings, or a dict from dotted keys to values.
    """
    summary = train_and_locate(cfg if is_loaded(cfg) and not overrides else load_config(cfg, overrides))
    del summary["run_dir"]
    return summary


def train_and_locate(cfg: Config) -> dict[str, Any]:
    """Train, and return what summary.json holds with a `run_dir`: the config's, if that still leads to the run."""
    with composed(cfg) as started:
        started.run()
        run = started.shared(OpenRuns).get(settle(cfg.run_dir))
        is_elsewhere = run is not None and run.path != Path(cfg.run_dir).resolve()
        run_dir = str(run.path) if run and is_elsewhere else cfg.run_dir
        return summary_of(cast(LearningContext, started.ctx)) | {"run_dir": run_dir}


def run_entry_point(entry: EntryPoint) -> dict[str, Any] | None:
    """Run a recipe and return what summary.json holds, or run a script, which reports for itself, and return None."""
    if isinstance(entry, ScriptEntry):
        run_script(Path(entry.script), entry.module, entry.arguments)
        return None
    rerun_config_file(entry.config_file, entry.config, entry.env_registration)
    return train(entry.config)


def resume_run(run_dir: str | os.PathLike[str], overrides: Overrides = ()) -> dict[str, Any] | None:
    """Go on with a run in this process, as `rlpipe resume` does, and return what `run_entry_point` does."""
    with restarted(run_dir, overrides) as entry:
        return run_entry_point(entry)
