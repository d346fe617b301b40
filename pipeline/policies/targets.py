"""The bootstrap target that the off-policy algorithms share."""

import torch
from torch import Tensor

from pipeline.batch import Batch


def td_target(batch: Batch, next_value: Tensor, gamma: float) -> Tensor:
    """[rows]. Only termination drops the future: a truncated episode would have gone on."""
    discount = batch.discount if "discount" in batch else gamma
    target: Tensor = batch.reward + discount * torch.where(batch.terminated.bool(), 0.0, next_value)
    if target.shape != next_value.shape:
        raise ValueError(f"The columns reward and terminated must have the shape [rows], but got {batch!r}.")
    return target.float()
