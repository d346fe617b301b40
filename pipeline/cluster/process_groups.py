"""torch.distributed groups that listen on one address only, and the one through which learners average."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from pipeline.kernel.errors import TrainingError

dist: Any = torch.distributed  # Its stubs lack most of what is used here.
_JOINING = timedelta(seconds=120)


def host_store(host: str, size: int, port: int = 0) -> Any:
    """Where the others meet. Given only a name and a port, torch would listen on every interface."""
    listener = socket.create_server((host, port), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, size, True, _JOINING, wait_for_workers=False, master_listen_fd=listener.detach())


def reach_store(host: str, port: int, size: int) -> Any:
    return dist.TCPStore(host, port, size, False, _JOINING)


def address_towards(host: str) -> str:
    """This machine's address on the way to `host`. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def gloo_group(store: Any, host: str, rank: int, size: int, timeout: timedelta) -> Any:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address_towards(host))], _JOINING
    group = gloo(store, rank, size, options)
    group._set_default_timeout(timeout)
    return group


class Learners:
    """Every learner holds the same batch and works on its own rows of it."""

    def __init__(self, store: Any, host: str, rank: int, size: int, device: torch.device) -> None:
        self._rank, self._size, self._store = rank, size, store
        if device.type == "cuda":
            self._group = dist.ProcessGroupNCCL(store, rank, size)
        else:
            self._group = gloo_group(store, host, rank, size, timedelta(seconds=60))
        self._device = device

    def own_rows(self, rows: int) -> slice:
        return slice(self._rank, None, self._size) if rows >= self._size else slice(None)

    def all_rows(self, own: Tensor, rows: int) -> Tensor:
        """From each learner's values for its `own_rows`."""
        if rows < self._size:
            return own
        whole = torch.zeros(rows, device=self._device)
        whole[self.own_rows(rows)] = own.to(self._device)
        return self._summed(whole).to(own.device)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, and to the same bits on every learner."""
        if tensors:
            mean = self._summed(torch.cat([each.reshape(-1) for each in tensors])) / self._size
            for tensor, piece in zip(tensors, mean.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_(piece.view(tensor.shape))

    def _summed(self, values: Tensor) -> Tensor:
        try:
            self._group.allreduce([values]).wait()
        except RuntimeError as error:
            raise TrainingError(f"Another learner has died or stopped answering: {error}") from None
        return values
