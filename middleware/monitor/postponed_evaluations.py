"""Evaluations that a stop signal has cut short, and that the resumed run makes up for."""

import time
from typing import Any, TypedDict

from pipeline import current_task
from pipeline.runs.env_record import EnvRecord
from pipeline.runs.stop_signals import StopRequest

GRACE_SECONDS = 1.0  # After a signal, an evaluation that ends within this time is let finish.


class PostponedEvaluation(TypedDict):
    """All that it takes to score the policy as it was, since the rest of the iteration may train it."""

    counters: dict[str, int]
    policy: Any
    training_envs: EnvRecord


class PostponingEvaluators(set[object]):
    """The task's evaluators that have postponed an evaluation. While there is one, the logger holds its line back."""


class StopDeadline:
    """Tells when an evaluation must give way to a stop signal."""

    def __init__(self) -> None:
        self._request = current_task().shared(StopRequest)
        self._deadline: float | None = None

    def has_passed(self) -> bool:
        if self._request.signal is None:
            return False
        if self._deadline is None:
            self._deadline = time.monotonic() + GRACE_SECONDS
        return time.monotonic() >= self._deadline
