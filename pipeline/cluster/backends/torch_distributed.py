"""The `torch` backend: nodes are the ranks of a torch.distributed job, and talk through gloo."""

import os
import pickle
import signal
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from pipeline.cluster.links.follower import serve
from pipeline.cluster.plan import Backend, Plan
from pipeline.cluster.process_groups import address_towards, dist, gloo_group, host_store, reach_store
from pipeline.kernel.errors import UsageError
from pipeline.kernel.router import Role
from pipeline.system.processes import ChildProcess

_FOREVER = timedelta(days=365)  # Node 0 watches the others' pulse instead.


class GlooConnection:
    def __init__(self, group: Any, peer: int) -> None:
        self._group, self._peer = group, peer

    def send(self, message: Any) -> None:
        content = torch.frombuffer(bytearray(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(content)]), content):
            self._wait(self._group.send, tensor)

    def recv(self) -> Any:
        size = self._wait(self._group.recv, torch.zeros(1, dtype=torch.int64))
        return pickle.loads(self._wait(self._group.recv, torch.empty(int(size), dtype=torch.uint8)).numpy().data)

    def close(self) -> None:
        """A rank ends when it is told to, or when rank 0 does."""

    def _wait(self, operation: Any, tensor: torch.Tensor) -> torch.Tensor:
        try:
            operation([tensor], self._peer, 0).wait(_FOREVER)
        except RuntimeError as error:
            raise EOFError from error
        return tensor


class GlooBackend(Backend):
    can_replace = False

    def __init__(self, store: Any, host: str, size: int, children: list[ChildProcess] | None = None) -> None:
        self._store, self._children, self.host = store, children or [], address_towards(host)
        self._group, self._unstarted = gloo_group(store, host, 0, size, _FOREVER), set(range(1, size))

    @classmethod
    def on_this_machine(cls, size: int) -> "GlooBackend":
        store = host_store(Backend.host, size)
        return cls(
            store,
            Backend.host,
            size,
            [ChildProcess(_serve_on_this_machine, store.port, rank, size) for rank in range(1, size)],
        )

    def connect(self, node: int, role: Role, settings: Any) -> GlooConnection:
        self._unstarted.discard(node)
        return GlooConnection(self._group, node)

    def close(self) -> None:
        while self._unstarted:
            with suppress(EOFError):
                GlooConnection(self._group, self._unstarted.pop()).send(("close",))
        for child in self._children:
            child.kill()


def serve_as_rank(store: Any, host: str, rank: int, size: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Rank 0 needs this node to finish the iteration.
        signal.signal(number, lambda number, frame: None)
    serve(GlooConnection(gloo_group(store, host, rank, size, _FOREVER), 0))


def meet_ranks(plan: Plan) -> tuple[Any, str, int]:
    """Under torchrun, or with RANK set and an address: the store, its host, and this process's rank."""
    rank, size = int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", plan.size))
    if size != plan.size:
        raise UsageError(
            f"The job has {size} ranks, but {plan.learners} learners, {plan.collectors} collectors and "
            f"{plan.evaluators} evaluators need {plan.size}. Change --nnodes, --nproc-per-node or --collectors."
        )
    if "MASTER_ADDR" in os.environ:
        store = next(dist.rendezvous("env://"))[0]
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"rlpipe {attempt}", store), os.environ["MASTER_ADDR"], rank
    host, _, port = (plan.address or "").rpartition(":")
    if not (host and port.isdigit()):
        raise UsageError("--address: without torchrun, the ranks need rank 0's address, as HOST:PORT.")
    return host_store(host, size, int(port)) if rank == 0 else reach_store(host, int(port), size), host, rank


def _serve_on_this_machine(port: int, rank: int, size: int) -> None:
    serve_as_rank(reach_store(Backend.host, port, size), Backend.host, rank, size)
