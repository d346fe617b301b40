"""Which part of a pipeline this process runs."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Role(Enum):
    COLLECTOR = "collector"
    LEARNER = "learner"
    EVALUATOR = "evaluator"
    ALL = "all"


@dataclass(frozen=True)
class Router:
    """This process's place among the nodes of a run. Inactive when it is the only one.

    Node 0 is the first learner, and leads the run. `rank` counts the `peers` that have this node's role.
    """

    is_active: bool = False
    node_id: int = 0
    labels: frozenset[str] = frozenset()
    roles: frozenset[Role] = frozenset()
    rank: int = 0
    peers: int = 1
    incarnation: int = 0  # Above 0 for a node that took another's place, after a fault or a resume.
    has_own_batch_size: bool = False
    link: Any = field(default=None, repr=False, compare=False)  # To the other nodes; see `pipeline.cluster`.

    @property
    def stream(self) -> str:
        """What sets this node's random streams apart. Learners share theirs, and so stay identical."""
        if not self.roles:
            return str(self.node_id)
        return "0" if Role.LEARNER in self.roles else f"{next(iter(self.roles)).value} {self.rank}.{self.incarnation}"

    def share(self, total: int) -> int:
        """This collector's part of a total over all of them; at least 1."""
        return max(1, (total + self.peers - 1 - self.rank) // self.peers)


class RunOver(BaseException):
    """Raised in place of an iteration on a node that was waiting for one."""


class _Process:
    router = Router()


this_process = _Process()
