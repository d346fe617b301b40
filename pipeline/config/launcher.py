"""Lets a command that runs a user's script decide what the script's `load_config` returns."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Loaded:
    """One call of `load_config`."""

    number: int
    file: str | None
    config: dict[str, Any]  # As it was returned; `result` is that object, which the script may have edited.
    result: Any


@dataclass
class Launcher:
    calls: int = 0
    is_cli: bool = False
    overrides: Sequence[str] = ()  # For every call.
    loaded: deque[Loaded] = field(default_factory=lambda: deque(maxlen=256))
    replacements: dict[int, dict[str, Any]] = field(default_factory=dict)  # By the call's number.


launcher = Launcher()
