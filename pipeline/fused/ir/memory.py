"""Gives every buffer of a program a place in one arena. Temporaries share places, which keeps them in the cache."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from pipeline.fused.ir.statements import Statement
from pipeline.fused.ir.views import Buffer

_LINE = 64  # Bytes in a cache line, so that no vector straddles two.


def allocate(statements: Sequence[Statement], further: Iterable[Buffer]) -> None:
    """Place the buffers of these statements, and `further` lasting ones, and fill in the constants."""
    used = [[view.buffer for view in each.reads + each.writes] for each in statements]
    last_use = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
    free: dict[int, list[int]] = defaultdict(list)
    placed: dict[Buffer, int] = {}
    end = 0
    for at, buffers in enumerate([*used, list(further)]):
        for buffer in buffers:
            if not buffer.is_external and buffer not in placed:
                placed[buffer] = size = -(-buffer.nbytes // _LINE) * _LINE
                if free[size] and not buffer.is_lasting:
                    buffer.start = free[size].pop()
                else:
                    buffer.start, end = end, end + size
        for buffer in dict.fromkeys(buffers):
            if not (buffer.is_external or buffer.is_lasting) and last_use[buffer] == at:
                free[placed[buffer]].append(buffer.start)
    arena = torch.zeros(end + _LINE, dtype=torch.uint8).untyped_storage()
    for buffer in placed:
        buffer.storage = arena
        if buffer.constant:
            ctypes.memmove(arena.data_ptr() + buffer.start, buffer.constant, len(buffer.constant))
