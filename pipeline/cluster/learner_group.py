"""Data-parallel learning over torch.distributed, for `rlpipe launch --learners`."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import Store

from pipeline.cluster.process_groups import gloo_group, nccl_group
from pipeline.kernel.errors import TrainingError, UsageError
from pipeline.policies.protocol import LearnerGroup


class DistributedLearnerGroup(LearnerGroup):
    """Every learner holds the same batch and works on its own rows of it. Building it waits for all of them."""

    def __init__(self, store: Store, host: str, rank: int, size: int, device: torch.device) -> None:
        self._rank, self._size, self._device = rank, size, device
        self._store = store  # On the leader it is the server, which must outlive the group.
        if device.type == "mps":
            raise UsageError("--learners: several learners can't share an Apple GPU. Use one, or device=cpu.")
        if device.type == "cuda":
            self._group = nccl_group(store, rank, size)
        else:
            self._group = gloo_group(store, host, rank, size, timedelta(seconds=60))

    def own_rows(self, rows: int) -> slice:
        return slice(self._rank, None, self._size) if rows >= self._size else slice(None)

    def all_rows(self, own: Tensor, rows: int) -> Tensor:
        if rows < self._size:
            return own
        whole = torch.zeros(rows, device=self._device)
        whole[self.own_rows(rows)] = own.to(self._device)
        return self._summed(whole).to(own.device)

    def average(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            mean = self._summed(torch.cat([each.reshape(-1) for each in tensors])) / self._size
            for tensor, part in zip(tensors, mean.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def _summed(self, values: Tensor) -> Tensor:
        try:
            self._group.allreduce([values]).wait()
        except RuntimeError as error:
            raise TrainingError(f"Another learner has died or stopped answering: {error}") from None
        return values
