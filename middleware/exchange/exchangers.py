"""The middleware that join a launched run's nodes. In a single process they do nothing."""

from collections.abc import Sequence
from typing import Any

from pipeline import Role, Task, UsageError, current_task, declare
from pipeline.kernel.context import LearningContext
from pipeline.kernel.declarations import Middleware, walk


class ContextExchanger(Middleware):
    """Brings the learner what the collectors gathered, and them the counters and weights, around each iteration.

    The fields that collector steps declare travel anyway; `fields` names more. It runs first, wherever it is put.
    """

    def __init__(self, fields: Sequence[str] = ()) -> None:
        self.fields = [fields] if isinstance(fields, str) else list(fields)
        self._side: Any = None
        # It stands in for the collector in a script that leaves that out on the learner.
        writes = ["trajectories", "trajectory_end_idx", "episodes", *self.fields]
        declare(role=Role.ALL, writes=writes if current_task().router.is_active else [], runs_first=True)(self)

    def __call__(self, ctx: Any) -> Any:
        return None if self._side is None else self._side(ctx)

    def connect(self, task: Task) -> None:
        from middleware.exchange.follower import Follower
        from middleware.exchange.leader import Leader
        from middleware.exchange.traffic import Layout, check_crossings

        if not isinstance(task.ctx, LearningContext):
            raise UsageError("A launched task needs task.start(ctx=OnlineRLContext()), or an OfflineRLContext.")
        if self._side is None:
            check_crossings(task.middleware)
            models = [each.model for each in _steps(task) if isinstance(each, ModelExchanger)]
            side: Any = Leader if task.router.node_id == 0 else Follower
            self._side = side(task.router.link, Layout(task, models, self.fields))

    def state_dict(self) -> int:
        """So that a resumed run's collectors repeat neither seeds nor episode ids."""
        return int(getattr(self._side, "incarnations", 0))

    def load_state_dict(self, incarnations: int) -> None:
        if self._side is not None:
            self._side.incarnations = incarnations


@declare(role=Role.ALL)
class ModelExchanger(Middleware):
    """Has the learner's state of this policy or module sent to the other nodes, whole, before each of their iterations.

    The policies of the stock collectors and evaluators are sent anyway.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, ctx: Any) -> None:
        """The weights travel with the `ContextExchanger`'s orders, so that they and the counters agree."""


def add_exchangers(task: Task) -> None:
    found = [each for each in task.middleware if isinstance(each, ContextExchanger)]
    if len(found) > 1 or len(found) < sum(isinstance(each, ContextExchanger) for each in _steps(task)):
        raise UsageError("A task takes one ContextExchanger, passed straight to task.use.")
    if not found:
        task.use(exchanger := ContextExchanger())
        found.append(exchanger)
    found[0].connect(task)


def _steps(task: Task) -> list[Any]:
    return [part for step in task.middleware for part in walk(step)]
