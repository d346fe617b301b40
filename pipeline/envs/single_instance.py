"""Serves simulators that allow one instance. The env that gave the spaces is kept as a spare for the launch."""

from collections.abc import Callable

from pipeline.envs.faults import CONSTRUCTOR, Fault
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


def advice_on_instances(fault: Fault, env_id: int | None, env_num: int, is_evaluation: bool) -> str:
    """Name the fix for such a simulator, if the env that raised while it was launched was a further one."""
    is_beside_training = is_evaluation and current_task().running
    is_further = bool(env_id) or (env_id is None and env_num > 1 and fault.phase == CONSTRUCTOR)
    if not (fault.details and (is_further or is_beside_training)):
        return ""
    beside = "Evaluation has envs of its own, beside those of training. " if is_beside_training else ""
    return (
        f"\n{beside}If the simulator allows one instance in a process, set env.type=parallel env.envs_per_worker=1. "
        "If it allows one in all, set env.num_envs=1 eval.every=0, and score the run afterwards: "
        "rlpipe eval RUN_DIR eval.num_envs=1."
    )
