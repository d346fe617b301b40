"""What is launched, on which nodes, and what a backend must provide."""

import os
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.kernel.errors import UsageError
from pipeline.kernel.invocation import ReplayAccess
from pipeline.kernel.router import Role, Router


@dataclass(frozen=True)
class Plan:
    """The nodes are numbered in this order: learners, collectors, evaluators."""

    collectors: int
    learners: int = 1
    evaluators: int = 0
    backend: str = "process"
    address: str | None = None

    @property
    def size(self) -> int:
        return self.learners + self.collectors + self.evaluators

    def nodes(self, role: Role) -> range:
        edges = [0, self.learners, self.learners + self.collectors, self.size]
        place = [Role.LEARNER, Role.COLLECTOR, Role.EVALUATOR].index(role)
        return range(edges[place], edges[place + 1])

    def role_of(self, node: int) -> Role:
        return next(role for role in (Role.LEARNER, Role.COLLECTOR, Role.EVALUATOR) if node in self.nodes(role))

    def name_of(self, node: int) -> str:
        role, word = self.role_of(node), "rank" if self.backend in ("torch", "slurm") else "node"
        return f"{role.value} {self.nodes(role).index(node)} ({word} {node})"

    def router(self, node: int, link: Any, **more: Any) -> Router:
        role = self.role_of(node)
        roles = frozenset({role, Role.EVALUATOR} if node == 0 and not self.evaluators else {role})
        peers, labels = self.nodes(role), frozenset(each.value for each in roles)
        return Router(
            True,
            node,
            labels,
            roles,
            peers.index(node),
            len(peers),
            link=link,
            local_peers=len(peers) if self.backend == "process" else 1,
            **more,
        )

    def replay_access(self, node: int) -> ReplayAccess:
        """The leader has the replay files. Further learners get its rows, and other nodes need none."""
        return ReplayAccess(
            owns_content=node == 0,
            stores_rows=self.role_of(node) is Role.LEARNER,
            can_share_memory=self.backend == "process",
        )


@dataclass(frozen=True)
class Job:
    """`source` is a config, a script, or if `resumes`, a run directory."""

    source: str
    overrides: tuple[str, ...]
    plan: Plan
    resumes: bool = False
    arguments: tuple[str, ...] = ()  # A script's own.
    working_dir: str = field(default_factory=os.getcwd)


class Connection(Protocol):
    """Carries Python objects, in order. One thread may send while another receives."""

    def send(self, message: Any) -> None: ...

    def recv(self) -> Any:
        """Raises EOFError once the other side is gone."""

    def close(self) -> None:
        """On node 0, also ends the node at the other side, if the backend can."""


class Backend:
    """Node 0's means of reaching the others."""

    can_replace = True
    ships_code = False
    host = "127.0.0.1"  # Where further learners reach node 0.

    def connect(self, node: int, role: Role, settings: Any) -> Connection:
        """Start the node, if it is not running yet. It then calls `pipeline.cluster.links.follower.serve`."""
        raise NotImplementedError

    def share_buffer(self, buffer: Any) -> Any:
        """A handle on the buffer's rows that works here, and on other nodes once it is sent there."""
        raise UsageError("cluster.replay: only the process and ray backends let collectors write straight to replay.")

    def run_opened(self, path: str) -> None:
        """The run has claimed this directory."""

    def close(self) -> None:
        pass
