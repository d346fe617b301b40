"""Envs that run in the calling thread."""

from typing import Any

from pipeline.envs.faults import Alarm, Fault, Limits, Overdue
from pipeline.envs.workers.executor import Backend
from pipeline.envs.workers.service import PHASE_OF, EnvService, Replies
from pipeline.kernel.errors import UsageError


class InlineBackend(Backend):
    def __init__(self, limits: Limits) -> None:
        self._alarm = None if limits == Limits() else Alarm(limits)
        self.service = EnvService(self._report, as_lists=True)
        self._replies: Replies = []

    def send(self, method: str, arguments: dict[int, Any]) -> None:
        if self._alarm is None:
            self._replies += self.service.handle(method, arguments)
        else:
            for env_id, argument in arguments.items():
                try:
                    with self._alarm.armed(PHASE_OF[method]):
                        replies = self.service.handle(method, {env_id: argument})
                except Overdue as error:
                    replies = [(env_id, Fault(PHASE_OF[method], str(error)))]
                self._replies += replies
        if method == "build":
            check_distinct([runner.env for runner in self.service.runners.values()])

    def wait(self, timeout: float | None) -> Replies:
        replies, self._replies = self._replies, []
        return replies

    def close(self) -> None:
        self.send("close", dict.fromkeys(self.service.runners))

    def _report(self, env_id: int, phase: str) -> None:
        if self._alarm is not None:
            self._alarm.enter(phase)


def check_distinct(envs: list[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise UsageError("A factory returned an env that is in use. It must build a new one at each call.")
