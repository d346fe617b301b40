"""Envs that were built to read their spaces, and are kept for the launch, since a simulator may start only once."""

from collections.abc import Callable

from pipeline.kernel.router import Role
from pipeline.kernel.task import current_task


class _Spares(list[Callable[[], None]]):
    """Each closes the spare env of one of the task's managers, if it still is one."""


def keep_spare(release: Callable[[], None]) -> bool:
    """Tell whether an env may stay open. If so, `release` is called before any other is built, and at the end."""
    task = current_task()
    if not task.running or (task.router.link is not None and Role.COLLECTOR not in task.router.roles):
        return False
    task.shared(_Spares).append(release)
    task.defer(release)
    return True


def release_spares() -> None:
    spares = current_task().shared(_Spares)
    while spares:
        spares.pop()()
