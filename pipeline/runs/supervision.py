"""Lets the process that started this run speak for it, as that of a set of seeds does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Supervisor:
    """With a `report` to hand each `Progress` to, the run draws no progress, and gives no advice on resuming."""

    report: Callable[[Any], None] | None = None


supervisor = Supervisor()
