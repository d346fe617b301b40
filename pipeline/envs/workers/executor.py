"""The interface between an env manager and the place where its envs run."""

from abc import ABC, abstractmethod

from pipeline.data.spaces import Space
from pipeline.envs.workers.messages import Arguments, Method, Replies

POLL_SECONDS = 0.05  # No wait is longer, so that workers that are overdue or dead get noticed.


class EnvExecutor(ABC):
    """Runs a manager's requests on its envs.

    An env that is sent a request gives exactly one reply, which may be a `Fault`, before it is sent the next.
    """

    @abstractmethod
    def send(self, method: Method, arguments: Arguments) -> None:
        """Start this method of `EnvService` for each env in `arguments`."""

    @abstractmethod
    def wait(self, timeout: float | None) -> Replies:
        """Return the replies that have arrived. It waits for the first, but may return early with none."""

    def share_memory(self, observation_space: Space, action_space: Space) -> None:  # noqa: B027
        """Pass steps through shared memory from now on, if that is quicker. All envs must fit these spaces."""

    @abstractmethod
    def close(self) -> None: ...


def poll_seconds(timeout: float | None) -> float:
    return POLL_SECONDS if timeout is None else max(0.0, min(timeout, POLL_SECONDS))
