"""Runs envs in the calling thread."""

from pipeline.envs.faults import Fault, Overdue, Phase
from pipeline.envs.timeouts import Alarm, Timeouts
from pipeline.envs.workers.executor import EnvExecutor
from pipeline.envs.workers.messages import PHASE_OF, Arguments, Method, Replies
from pipeline.envs.workers.service import EnvService, check_distinct_envs


class InlineExecutor(EnvExecutor):
    """Does all the work in `send`, and keeps the replies for `wait`."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._alarm = None if timeouts == Timeouts() else Alarm(timeouts)
        self.service = EnvService(self._report, as_lists=True)
        self._replies: Replies = {}

    def send(self, method: Method, arguments: Arguments) -> None:
        if self._alarm is None:
            self._replies |= self.service.handle(method, arguments)
        else:
            for env_id, argument in arguments.items():
                try:
                    with self._alarm.armed(PHASE_OF[method]):
                        self._replies |= self.service.handle(method, {env_id: argument})
                except Overdue as error:
                    self._replies[env_id] = Fault(PHASE_OF[method], str(error))
        if method == "build":
            check_distinct_envs(self.service.runners.values())

    def wait(self, timeout: float | None) -> Replies:
        replies, self._replies = self._replies, {}
        return replies

    def close(self) -> None:
        self.send("close", dict.fromkeys(self.service.runners))

    def _report(self, env_id: int, phase: Phase) -> None:
        if self._alarm is not None:
            self._alarm.enter(phase)
