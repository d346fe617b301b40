"""What the off-policy algorithms share: the bootstrap target, and how much each sampled row counts."""

from typing import Any

import torch
from torch import Tensor

from pipeline.batch import Batch, column_names
from pipeline.trees import Columns

_WEIGHING = frozenset(["priority_weight", "learning_mask"])


def is_plain_sample(rows: Columns) -> bool:
    return _WEIGHING.isdisjoint(rows)


def as_single_steps(batch: Any) -> Any:
    """Slices or sequences of shape [runs, time], as rows."""
    if isinstance(batch, Batch) and "learning_mask" in column_names(batch) and batch.learning_mask.ndim == 2:
        return batch.map(lambda leaf: leaf.flatten(0, 1))
    return batch


def row_weights(batch: Batch) -> Tensor | None:
    """[rows], or None for all alike. With a mask, a weighted mean is the mean over the rows that it lets through."""
    if _WEIGHING.isdisjoint(column_names(batch)):
        return None
    weight: Tensor | float = batch.priority_weight.float() if "priority_weight" in batch else 1.0
    if "learning_mask" in batch:
        mask = batch.learning_mask.float()
        weight = weight * mask / mask.mean().clamp(min=1e-12)
    assert isinstance(weight, Tensor)
    return weight


def weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """Over the last axis."""
    return (values if weight is None else values * weight).mean(dim=-1)


def td_target(batch: Batch, next_value: Tensor, gamma: float) -> Tensor:
    """[rows]. Only termination drops the future: a truncated episode would have gone on."""
    discount = batch.discount if "discount" in batch else gamma
    target: Tensor = batch.reward + discount * torch.where(batch.terminated.bool(), 0.0, next_value)
    if target.shape != next_value.shape:
        raise ValueError(f"The columns reward and terminated must have the shape [rows], but got {batch!r}.")
    return target.float()
