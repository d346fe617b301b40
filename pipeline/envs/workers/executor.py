"""What a manager asks of the place where its envs run."""

import time
from abc import ABC, abstractmethod
from typing import Any

from pipeline.data.spaces import Space
from pipeline.envs.faults import Fault, Limits
from pipeline.envs.workers.service import Replies


class Backend(ABC):
    """Each env that is sent a request gets exactly one reply, which may be a `Fault`, before its next."""

    @abstractmethod
    def send(self, method: str, arguments: dict[int, Any]) -> None:
        """Ask for a method of `EnvService`, with an argument for each env."""

    @abstractmethod
    def wait(self, timeout: float | None) -> Replies:
        """The replies that have arrived. Blocks until there is one, but may also return early with none."""

    def share(self, observation_space: Space, action_space: Space) -> None:  # noqa: B027
        """Told once that all envs have this layout, so that observations can take a faster way."""

    @abstractmethod
    def close(self) -> None: ...


def overdue(limits: Limits, phase: str, began: float) -> Fault | None:
    limit = limits.of(phase)
    return (
        Fault(phase, limits.overrun(phase), lost=True)
        if limit is not None and time.monotonic() - began > limit
        else None
    )


def slice_of_wait(timeout: float | None) -> float:
    """Waits are cut short to look for workers that are overdue or dead."""
    return 0.05 if timeout is None else max(0.0, min(timeout, 0.05))
