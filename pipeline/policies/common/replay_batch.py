"""What the off-policy algorithms share: the bootstrap target, and how much each sampled row counts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch, column_names, to_arrays
from pipeline.data.trees import Columns
from pipeline.policies.common.sequences import as_sequences, sequence_errors, unrolled

_WEIGHING = frozenset(["priority_weight", "learning_mask"])
_SPECIAL = _WEIGHING | {"action_mask", "next_action_mask"}


class ReplayBatch:
    """The `rows` of a sample that this learner trains on, and the way back for their errors."""

    def __init__(self, sample: Batch, learners: Any, state_size: int, nstep: int, gamma: float) -> None:
        self._learners, self._counts = learners, None
        whole = as_sequences(sample) if state_size else sample
        self._length = len(whole)
        self.rows = whole if learners is None else whole[learners.own_rows(self._length)]
        if state_size:
            self._counts, self.rows = self.rows.learning_mask, unrolled(self.rows, state_size, nstep, gamma)
        self.weight = row_weights(self.rows)

    def through(self, fused_update: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """The metrics of a fused update of critics, which takes arrays and also returns each one's errors."""
        with np.errstate(all="ignore"):  # It checks its losses.
            metrics, errors = fused_update(
                to_arrays(self.rows), None if self.weight is None else self.weight.numpy(), *arguments
            )
        return dict(metrics) if self.weight is None else {**metrics, "td_error": np.abs(errors).mean(axis=0)}

    def feedback(self, errors: Tensor | None) -> dict[str, np.ndarray]:
        """The metric `td_error`, for each row of the sample, if its rows are weighed."""
        if self.weight is None or errors is None:
            return {}
        errors = errors.detach() if self._counts is None else sequence_errors(errors.detach(), self._counts)
        found = (errors if self._learners is None else self._learners.all_rows(errors, self._length)).numpy(force=True)
        return {"td_error": found if self._counts is None else found.repeat(self._counts.shape[1])}


def optional(batch: Batch, name: str) -> Any:
    return batch[name] if name in batch else None  # noqa: SIM401


def is_plain_sample(rows: Columns) -> bool:
    return _SPECIAL.isdisjoint(rows)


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
    """Shaped like `next_value`, whose last axis is the rows.

    Only termination drops the future: a truncated episode would have gone on.
    """
    discount = batch.discount if "discount" in batch else gamma
    target: Tensor = batch.reward + discount * torch.where(batch.terminated.bool(), 0.0, next_value)
    if target.shape != next_value.shape or batch.reward.ndim != 1:
        raise ValueError(f"The columns reward and terminated must have the shape [rows], but got {batch!r}.")
    return target.float()
