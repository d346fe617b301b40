"""Tells from another thread whether a thread is stuck in its envs.

It reads that thread's stack, so the steps themselves do no bookkeeping.
"""

import sys
import time
from types import FrameType

from pipeline.envs.manager import EnvManager

_ENV_MODULES = f"{__package__}."


class EnvCallWatch:
    """Watches the thread with this id. Poll `seconds_in_call` to keep it up to date."""

    def __init__(self, thread: int) -> None:
        self._thread, self._since = thread, 0.0
        self._call: FrameType | None = None

    def seconds_in_call(self) -> float:
        """Return for how long every poll has found the thread in the same call into this package."""
        frame, outermost = sys._current_frames().get(self._thread), None
        while frame is not None:
            if frame.f_globals.get("__name__", "").startswith(_ENV_MODULES):
                outermost = frame
            frame = frame.f_back
        if outermost is None or outermost is not self._call:
            self._call, self._since = outermost, time.monotonic()
        return time.monotonic() - self._since

    @property
    def is_in_untimed_step(self) -> bool:
        """Whether the call that the last poll found is a step that no `env.step_timeout` limits."""
        if self._call is None or self._call.f_code.co_name != "step":
            return False
        owner = self._call.f_locals.get("self")
        return not isinstance(owner, EnvManager) or owner.timeouts.step_timeout is None
