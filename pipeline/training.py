"""Runs the recipe that a config names."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.kernel.context import OfflineRLContext, OnlineRLContext
from pipeline.kernel.errors import ConfigError
from pipeline.kernel.task import Task, task
from pipeline.runs.directory import summary_of
from pipeline.runs.origin import StartedByRecipe
from pipeline.system.imports import import_object
from pipeline.system.profiling import profile
from pipeline.system.seeding import derive_seed, seeded_globals


@contextmanager
def composed(cfg: Any) -> Iterator[Task]:
    """The default task, started and filled by `cfg.recipe`."""
    import torch  # noqa: F401  # seeded_globals seeds torch only if it is loaded.

    recipe = import_object(cfg.recipe, "recipe")
    try:
        inspect.signature(recipe).bind(cfg)
    except TypeError as error:
        raise ConfigError(f"recipe: {cfg.recipe} must be a function of one argument, the config ({error}).") from None
    ctx = OfflineRLContext() if "dataset" in cfg else OnlineRLContext()
    with seeded_globals(derive_seed(cfg.seed, "globals")), task.start(ctx=ctx):
        task.shared(StartedByRecipe).is_so = True
        recipe(cfg)
        if not task.middleware:
            raise ConfigError(f"recipe: {cfg.recipe} added no middleware. It must call task.use(...).")
        if cfg.get("profile"):
            profile(task)
        yield task


def train(cfg: Any) -> dict[str, Any]:
    """Train as `rlpipe train` does, and return what summary.json holds."""
    with composed(cfg) as started:
        started.run()
        return summary_of(started.ctx)
