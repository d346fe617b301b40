"""Which part of a pipeline this process runs."""

from dataclasses import dataclass
from enum import Enum


class Role(Enum):
    COLLECTOR = "collector"
    LEARNER = "learner"
    EVALUATOR = "evaluator"
    ALL = "all"


@dataclass(frozen=True)
class Router:
    """This process's place among the nodes of a run. Inactive when it is the only one."""

    is_active: bool = False
    node_id: int = 0
    labels: frozenset[str] = frozenset()
