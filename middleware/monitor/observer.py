"""The base of middleware that look at finished iterations."""

from pipeline import Context, current_task, declare
from pipeline.kernel.declarations import Middleware


@declare(leader_only=True)
class Observer(Middleware):
    """Works in `on_iteration_end`, after all second halves, so its place in the list does not matter."""

    _has_joined = False

    def __call__(self, ctx: Context) -> None:
        if not self._has_joined:  # The task does not know of it yet if a lambda or a decorator hides it.
            self._has_joined = True
            current_task().adopt(self)
            current_task().defer(self._leave)

    def _leave(self) -> None:
        self._has_joined = False
