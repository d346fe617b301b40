"""Estimates from the spaces the least memory that a buffer and its samples will take, before any row is written."""

import math

import numpy as np

from pipeline.config.sizes import member_bytes, require_memory
from pipeline.data.spaces import Space, leaf_spaces
from pipeline.replay.storages import frames
from pipeline.replay.units import NStep, Sequence, Unit

_SLOT_BYTES, _REWARD_BYTES = 8, 4


def least_row_bytes(observation_space: Space | None, action_space: Space | None) -> int:
    """Count the bytes of a stored step. An image takes one new frame, since stacks and successors share the rest."""
    size = _REWARD_BYTES + (0 if action_space is None else member_bytes(action_space))
    for part in () if observation_space is None else leaf_spaces(observation_space):
        if part.shape is not None and frames.is_image(part.shape, np.dtype(part.dtype)):
            size += math.prod(frames.frame_shape(part.shape))
        else:
            size += 2 * member_bytes(part)
    return size


def check_sample_fits(unit: Unit, batch_size: int, row_bytes: int, *, is_recurrent: bool) -> None:
    """Refuse a batch that does not fit in memory once the unit has expanded its anchors."""
    keys, size = "policy.learn.batch_size", row_bytes
    if isinstance(unit, NStep):
        keys, size = f"policy.nstep, {keys}", size + unit.steps * (_SLOT_BYTES + 2 * _REWARD_BYTES)
    elif isinstance(unit, Sequence):
        own = "policy.model.max_seq_len, policy.model.burn_in, policy.nstep" if is_recurrent else "replay.unit"
        steps = unit.burn_in + unit.length + unit.bootstrap
        keys, size = f"{own}, {keys}", steps * size + (steps - 1) * unit.dilation * _SLOT_BYTES
    require_memory(keys, f"a sample of {batch_size:,} from replay", batch_size * size)
