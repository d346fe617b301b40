"""Lets a command that runs a user's script decide what the script's `load_config` returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Loaded:
    """One call of `load_config`."""

    number: int
    file: str | None
    config: dict[str, Any]


@dataclass
class Launcher:
    calls: int = 0
    latest: Loaded | None = None
    replacements: dict[int, dict[str, Any]] = field(default_factory=dict)  # By the call's number.


launcher = Launcher()
