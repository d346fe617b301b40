"""The bootstrapped target of the algorithms that learn Q values."""

import torch
from torch import Tensor

from pipeline.data.batch import Batch


def td_target(batch: Batch, next_value: Tensor, gamma: float) -> Tensor:
    """Compute `reward + discount * next_value`, in the shape of `next_value`, whose last axis is the rows.

    Only termination drops the future: a truncated episode would have gone on.
    """
    discount = batch.discount if "discount" in batch else gamma
    target: Tensor = batch.reward + discount * torch.where(batch.terminated.bool(), 0.0, next_value)
    if target.shape != next_value.shape or batch.reward.ndim != 1:
        raise ValueError(f"The columns reward and terminated must have the shape [rows], but got {batch!r}.")
    return target.float()
