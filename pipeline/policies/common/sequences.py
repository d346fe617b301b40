"""Turns replayed sequences into the batch that a recurrent network learns from.

That batch has a row for each step that enters the loss. Its `obs` and `next_obs` are instead whole sequences, in the
form that `RecurrentEncoder.forward` takes.
"""

import torch
from torch import Tensor

from pipeline.connectors import StartStates
from pipeline.data.batch import Batch, column_names
from pipeline.kernel.errors import UsageError

_PRIORITY_OF_MAX = 0.9  # R2D2's mix of a sequence's largest and mean error.
_OF_THE_LAST_STEP = ("terminated", "truncated", "done", "next_action_mask")
_NOT_AS_STORED = {"obs", "next_obs", "reward", "discount", "learning_mask", "validity_mask"}


def as_sequences(rows: Batch) -> Batch:
    """Reshape a flat sample of replay's `sequence` unit to [sequences, time]."""
    if "step_in_sequence" not in rows:
        raise UsageError(
            "A recurrent policy learns from sequences. Build the buffer with ReplayBuffer.from_config(cfg), "
            "or give it unit=Sequence(...)."
        )
    time = int(rows.step_in_sequence.max()) + 1
    return rows.map(lambda leaf: leaf.unflatten(0, (-1, time)))


def unrolled(sequences: Batch, state_size: int, nstep: int, gamma: float) -> Batch:
    """Make a transition of up to `nstep` steps for each step in `learning_mask`. The steps before those are burn-in."""
    valid, is_learned = sequences.validity_mask, sequences.learning_mask
    time = torch.arange(valid.shape[1], device=valid.device)
    burn_in, ends = int(is_learned[0].int().argmax()), (valid * (time + 1)).amax(dim=1)
    sequence, start = is_learned.nonzero().unbind(1)
    span = (ends[sequence] - start).clamp(max=nstep)
    last = start + span - 1

    ahead = torch.arange(nstep, device=valid.device)
    rewards = sequences.reward[sequence[:, None], (start[:, None] + ahead).clamp(max=len(time) - 1)]
    rows = {"reward": (rewards * gamma**ahead * (ahead < span[:, None])).sum(dim=1), "discount": gamma**span}
    for name in sorted(column_names(sequences) - _NOT_AS_STORED):
        rows[name] = sequences[name][sequence, last if name in _OF_THE_LAST_STEP else start]

    # The RNN reads each sequence's observations and then its last next_obs, which also serves as the padding.
    both = Batch.cat([Batch({"obs": sequences.obs[:, :, None]}), Batch({"obs": sequences.next_obs[:, :, None]})])
    width = int(last.max()) + 2
    places, numbers = torch.arange(width, device=valid.device), torch.arange(len(ends), device=valid.device)[:, None]
    is_past = places >= ends[:, None]
    steps = both.obs[numbers + is_past * len(ends), torch.minimum(places, ends[:, None] - 1), 0]
    shared = dict(steps=steps, state_in=_first_states(sequences, state_size), burn_in=valid[:, :burn_in])
    first = sequence * (width - burn_in) - burn_in
    return Batch(rows | {"obs": shared | {"pick": first + start}, "next_obs": shared | {"pick": first + last + 1}})


def sequence_errors(errors: Tensor, learning_mask: Tensor) -> Tensor:
    """Compute each sequence's priority from the TD errors of its `unrolled` rows."""
    spread = errors.new_zeros(learning_mask.shape)
    spread[learning_mask] = errors.abs()
    mean = spread.sum(dim=1) / learning_mask.sum(dim=1)
    return _PRIORITY_OF_MAX * spread.amax(dim=1) + (1 - _PRIORITY_OF_MAX) * mean


def _first_states(sequences: Batch, state_size: int) -> Tensor:
    if "state" in sequences:
        recorded: Tensor = StartStates()(Batch({"state": sequences.state})).state_in
        return recorded
    reward: Tensor = sequences.reward
    return reward.new_zeros((len(reward), state_size)).float()  # Warm-up records no state.
