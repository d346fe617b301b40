"""Prepares a sample of replay or of a dataset for an update: its rows, their weights, and their new priorities."""

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch, column_names
from pipeline.kernel.errors import UsageError
from pipeline.models.encoders import recurrent_encoder_of
from pipeline.models.losses import row_weights
from pipeline.policies.common.hooks import Hooks
from pipeline.policies.common.sequences import as_sequences, sequence_errors, unrolled


def learner_rows(policy: Hooks, batch: Batch | list[Batch]) -> Batch:
    """Find the action masks, apply the learner stages, and move the rows to the policy's device."""
    if isinstance(batch, list):
        batch = [policy.masks.for_learning(episode) for episode in batch]
    else:
        batch = policy.masks.for_learning(batch if type(batch) is Batch else Batch(batch))
    rows: Batch = policy.connectors.learner(batch)
    return rows if policy.device.type == "cpu" else rows.to(policy.device)


class ReplayBatch:
    """The `rows` of a sample that this learner trains on, and the `weight` of each in the loss.

    A recurrent policy's sample consists of sequences.
    """

    def __init__(self, policy: Hooks, sample: Batch) -> None:
        self._learners, self._learning_mask = policy.learners, None
        whole = learner_rows(policy, as_single_steps(sample))
        whole = as_sequences(whole) if policy.has_memory else whole
        self._length = len(whole)
        self.rows = whole if policy.learners is None else whole[policy.learners.own_rows(self._length)]
        if policy.has_memory:
            state_size, self._learning_mask = recurrent_encoder_of(policy.model).state_size, self.rows.learning_mask
            self.rows = unrolled(self.rows, state_size, policy.settings.get("nstep", 1), policy.settings.gamma)
        self.count = len(self.rows.reward) if policy.has_memory else len(self.rows)
        self.weight = row_weights(self.rows)

    def feedback(self, errors: Tensor | np.ndarray | None) -> dict[str, np.ndarray]:
        """Turn the errors of `rows` into the metric `td_error` for each row of the whole sample, if it is weighted."""
        if self.weight is None or errors is None:
            return {}
        errors = torch.as_tensor(errors)
        if errors.shape != (self.count,):
            raise UsageError(
                f"td_error must have one number for each of {self.count} rows, not the shape {errors.shape}."
            )
        errors = errors if self._learning_mask is None else sequence_errors(errors, self._learning_mask)
        found = (errors if self._learners is None else self._learners.all_rows(errors, self._length)).numpy(force=True)
        return {"td_error": found if self._learning_mask is None else found.repeat(self._learning_mask.shape[1])}


def as_single_steps(batch: Batch | list[Batch]) -> Batch | list[Batch]:
    """Flatten slices or sequences of shape [sequences, time] into rows. Anything else is returned as it is."""
    if isinstance(batch, Batch) and "learning_mask" in column_names(batch) and batch.learning_mask.ndim == 2:
        return batch.map(lambda leaf: leaf.flatten(0, 1))
    return batch
