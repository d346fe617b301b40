"""Turns collected or replayed rows into what a network with memory learns from.

The result has a row for each step that counts. Its `obs` and `next_obs` are the runs that `RecurrentEncoder` takes.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.connectors import StartStates
from pipeline.data.batch import Batch, column_names, map_tensors
from pipeline.kernel.errors import UsageError

_PRIORITY_OF_MAX = 0.9  # R2D2's mix of a sequence's largest and mean error.


def real_steps(runs: Batch) -> Batch:
    """From what `TimeAxis` and `StartStates` give."""
    longest = int(runs.seq_lens.max())
    mask = runs.loss_mask[:, :longest]
    timed = [name for name in column_names(runs) if name not in ("obs", "state_in", "seq_lens", "loss_mask")]
    rows = {name: runs[name][:, :longest][mask] for name in timed}
    return Batch(rows | {"obs": dict(steps=runs.obs[:, :longest], state_in=runs.state_in, pick=_positions(mask))})


def as_sequences(rows: Batch) -> Batch:
    """A flat sample of the `sequence` unit, as [sequences, time]."""
    if "step_in_sequence" not in rows:
        raise UsageError(
            "A policy with memory learns from sequences. Build the buffer with ReplayBuffer.from_config(cfg), "
            "or give it unit=Sequence(...)."
        )
    time = int(rows.step_in_sequence.max()) + 1
    return rows.map(lambda leaf: leaf.unflatten(0, (-1, time)))


def unrolled(sequences: Batch, state_size: int, nstep: int, gamma: float) -> Batch:
    """Transitions of up to `nstep` steps, for the rows of the `learning_mask`. The rows before those are burn-in."""
    valid, counts = sequences.validity_mask, sequences.learning_mask
    time = torch.arange(valid.shape[1], device=valid.device)
    burn_in, ends = int(counts[0].int().argmax()), (valid * (time + 1)).amax(dim=1)
    run, start = counts.nonzero().unbind(1)
    span = (ends[run] - start).clamp(max=nstep)
    last = start + span - 1

    ahead = torch.arange(nstep, device=valid.device)
    rewards = sequences.reward[run[:, None], (start[:, None] + ahead).clamp(max=len(time) - 1)]
    rows = {"reward": (rewards * gamma**ahead * (ahead < span[:, None])).sum(dim=1), "discount": gamma**span}
    taken_at = {"action": start, "action_mask": start, "priority_weight": start}
    for name, at in (taken_at | {"terminated": last, "next_action_mask": last}).items():
        if name in sequences:
            rows[name] = sequences[name][run, at]

    # Each run's observations and then its last next_obs, which the padding repeats.
    both = Batch.cat([Batch({"obs": sequences.obs[:, :, None]}), Batch({"obs": sequences.next_obs[:, :, None]})])
    width = int(last.max()) + 2
    places, runs = torch.arange(width, device=valid.device), torch.arange(len(ends), device=valid.device)[:, None]
    is_past = places >= ends[:, None]
    steps = both.obs[runs + is_past * len(ends), torch.minimum(places, ends[:, None] - 1), 0]
    shared = dict(steps=steps, state_in=_first_states(sequences, state_size), burn_in=valid[:, :burn_in])
    first = run * (width - burn_in) - burn_in
    return Batch(rows | {"obs": shared | {"pick": first + start}, "next_obs": shared | {"pick": first + last + 1}})


def sequence_errors(errors: Tensor, learning_mask: Tensor) -> Tensor:
    """One for each sequence, from those of its `unrolled` rows."""
    spread = errors.new_zeros(learning_mask.shape)
    spread[learning_mask] = errors.abs()
    mean = spread.sum(dim=1) / learning_mask.sum(dim=1)
    return _PRIORITY_OF_MAX * spread.amax(dim=1) + (1 - _PRIORITY_OF_MAX) * mean


def _first_states(sequences: Batch, state_size: int) -> Any:
    if "state" in sequences:
        return StartStates()(Batch({"state": sequences.state})).state_in
    return map_tensors(lambda leaf: leaf.new_zeros((len(leaf), state_size)).float(), sequences.reward)  # Warm-up rows.


def _positions(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0]
