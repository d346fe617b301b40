"""The base of middleware that look at finished iterations."""

from pipeline import Context, Task, current_task, declare
from pipeline.config.validated import Config
from pipeline.kernel.declarations import Middleware
from pipeline.recipe_edits.apply import apply_edits


@declare(leader_only=True)
class Observer(Middleware):
    """Works in `on_iteration_end`, after all second halves, so its place in the list does not matter."""

    _has_joined = False
    _cfg: Config | None = None  # Of one that records the config in a run directory.

    def edit_task(self, task: Task) -> None:
        """Apply the config's `middleware`, so that config.json is also true of a task that a script has composed."""
        if self._cfg is not None:
            apply_edits(task, self._cfg)

    def __call__(self, ctx: Context) -> None:
        if not self._has_joined:  # The task does not know of it yet if a lambda or a decorator hides it.
            self._has_joined = True
            current_task().adopt(self)
            current_task().defer(self._leave)

    def _leave(self) -> None:
        self._has_joined = False
