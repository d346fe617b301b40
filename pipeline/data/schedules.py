"""Values that follow the env step: learning rates, clip ratios, epsilon."""

import math
from collections.abc import Callable, Mapping
from typing import cast

Schedule = Callable[[int], float]


def make_schedule(spec: object) -> Schedule:
    """Build a schedule from a constant or from `dict(start, end, steps, type)`, which holds `end` from `steps` on.

    "linear" moves in equal steps, "exp" in equal ratios, and "cosine" along half a cosine wave.
    """
    if not isinstance(spec, Mapping):
        constant = float(cast(float, spec))
        return lambda step: constant
    start, end, steps = float(spec["start"]), float(spec["end"]), spec["steps"]
    curves: dict[str, Callable[[float], float]] = {
        "linear": lambda progress: start + (end - start) * progress,
        "exp": lambda progress: start * math.pow(end / start, progress),
        "cosine": lambda progress: end + (start - end) * (1 + math.cos(math.pi * progress)) / 2,
    }
    curve = curves[spec.get("type", "linear")]
    return lambda step: end if step >= steps else curve(step / steps)


class Every:
    """Fires when a counter has reached or passed another multiple of `period`. Never, if that is 0."""

    def __init__(self, period: int) -> None:
        self._period = period
        self.load_state_dict(0)

    def due(self, count: int) -> bool:
        if count < self._next:
            return False
        self.load_state_dict(count)
        return True

    def state_dict(self) -> int:
        return self._fired_at

    def load_state_dict(self, fired_at: int) -> None:
        self._fired_at = fired_at
        self._next = (fired_at // self._period + 1) * self._period if self._period else math.inf
