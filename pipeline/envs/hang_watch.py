"""Tells from another thread whether a thread is stuck in its envs, at no cost to the steps."""

import sys
import time
from types import FrameType


class EnvCallWatch:
    def __init__(self, thread: int) -> None:
        self._thread, self._since = thread, 0.0
        self._call: FrameType | None = None

    def seconds_in_call(self) -> float:
        """For how long each look has found the thread in the same call to an env manager."""
        frame, outermost = sys._current_frames().get(self._thread), None
        while frame is not None:
            outermost = frame if frame.f_globals.get("__name__", "").startswith("pipeline.envs.") else outermost
            frame = frame.f_back
        if outermost is None or outermost is not self._call:
            self._call, self._since = outermost, time.monotonic()
        return time.monotonic() - self._since

    @property
    def is_in_untimed_step(self) -> bool:
        """Whether that call is a step, for which the manager has no time limit of its own."""
        if self._call is None or self._call.f_code.co_name != "step":
            return False
        return getattr(getattr(self._call.f_locals.get("self"), "_limits", None), "step_timeout", None) is None
