"""Prepares a sample of replay or of a dataset for an update: its rows, their weights, and their new priorities."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.data.batch import Batch, column_names, to_arrays
from pipeline.data.trees import Columns
from pipeline.policies.common.sequences import as_sequences, sequence_errors, unrolled
from pipeline.policies.protocol import LearnerGroup

_WEIGHT_COLUMNS = frozenset(["priority_weight", "learning_mask"])
_WEIGHT_AND_MASK_COLUMNS = _WEIGHT_COLUMNS | {"action_mask", "next_action_mask"}


class ReplayBatch:
    """The `rows` of a sample that this learner trains on, and the `weight` of each in the loss.

    A `state_size` above 0 means that the policy is recurrent, and that the sample consists of sequences.
    """

    def __init__(self, sample: Batch, learners: LearnerGroup | None, state_size: int, nstep: int, gamma: float) -> None:
        self._learners, self._learning_mask = learners, None
        whole = as_sequences(sample) if state_size else sample
        self._length = len(whole)
        self.rows = whole if learners is None else whole[learners.own_rows(self._length)]
        if state_size:
            self._learning_mask, self.rows = self.rows.learning_mask, unrolled(self.rows, state_size, nstep, gamma)
        self.weight = row_weights(self.rows)

    def update_fused(
        self, fused_update: Callable[..., tuple[dict[str, float], np.ndarray]], *arguments: object
    ) -> dict[str, Any]:
        """Run the fused update of SAC or TD3 on the rows as arrays. Return its metrics, with `td_error` if weighted."""
        with np.errstate(all="ignore"):  # The update checks its losses itself.
            metrics, errors = fused_update(
                to_arrays(self.rows), None if self.weight is None else self.weight.numpy(), *arguments
            )
        return dict(metrics) if self.weight is None else {**metrics, "td_error": np.abs(errors).mean(axis=0)}

    def feedback(self, errors: Tensor | None) -> dict[str, np.ndarray]:
        """Turn the errors of `rows` into the metric `td_error` for each row of the whole sample, if it is weighted."""
        if self.weight is None or errors is None:
            return {}
        errors = (
            errors.detach() if self._learning_mask is None else sequence_errors(errors.detach(), self._learning_mask)
        )
        found = (errors if self._learners is None else self._learners.all_rows(errors, self._length)).numpy(force=True)
        return {"td_error": found if self._learning_mask is None else found.repeat(self._learning_mask.shape[1])}


def optional_column(batch: Batch, name: str) -> Any:
    return batch[name] if name in batch else None  # noqa: SIM401


def is_plain_sample(rows: Columns) -> bool:
    """Check that a sample has neither weights nor action masks."""
    return _WEIGHT_AND_MASK_COLUMNS.isdisjoint(rows)


def as_single_steps(batch: Batch | list[Batch]) -> Batch | list[Batch]:
    """Flatten slices or sequences of shape [sequences, time] into rows. Anything else is returned as it is."""
    if isinstance(batch, Batch) and "learning_mask" in column_names(batch) and batch.learning_mask.ndim == 2:
        return batch.map(lambda leaf: leaf.flatten(0, 1))
    return batch


def row_weights(batch: Batch) -> Tensor | None:
    """Return each row's weight in the loss, or None if all rows count alike.

    A `learning_mask` is scaled so that a weighted mean is the mean over the rows that it lets through.
    """
    if _WEIGHT_COLUMNS.isdisjoint(column_names(batch)):
        return None
    weight: Tensor | float = batch.priority_weight.float() if "priority_weight" in batch else 1.0
    if "learning_mask" in batch:
        mask = batch.learning_mask.float()
        weight = weight * mask / mask.mean().clamp(min=1e-12)
    assert isinstance(weight, Tensor)
    return weight


def weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """Average `values * weight` over the last axis."""
    return (values if weight is None else values * weight).mean(dim=-1)
