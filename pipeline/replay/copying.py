"""Moves the rows of one buffer into another with other parts or another size."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.kernel.errors import UsageError
from pipeline.replay.engine.arena import Arena
from pipeline.replay.episodes import Episodes, Links
from pipeline.replay.ring import Ring
from pipeline.replay.rows import Rows, as_columns, column, is_record
from pipeline.replay.writers import RoundRobinWriter

_ROWS_AT_ONCE = 1024


def transfer(source: Ring, target: Ring) -> None:
    """Replace the target's rows, with their priorities and episodes. A refusal leaves the target unchanged."""
    slots = source.writer.live_slots()
    if len(slots) > target.capacity:
        raise UsageError(
            f"replay.size: the saved buffer has {len(slots):,} rows, and {target.capacity:,} would lose some."
        )
    links = None if target.episodes is None or not len(slots) else _links(source, slots, target.episodes)
    own_priorities: list[Any] = []  # For each chunk an array, or None if its rows bring none.
    for rows in _chunks(source, slots):
        rows, _ = target.storage.accept(rows)
        target.writer.check(rows)
        own_priorities.append(target.prioritized.priorities_in(rows) if target.prioritized else None)
    priorities = None
    if source.prioritized is not None:
        priorities = source.prioritized.priorities[slots]
    elif own_priorities and all(each is not None for each in own_priorities):
        priorities = np.concatenate(own_priorities)
    target.refill(_chunks(source, slots), links, priorities)


def _chunks(source: Ring, slots: np.ndarray) -> Iterator[Rows]:
    for start in range(0, len(slots), _ROWS_AT_ONCE):
        rows = source.storage.read(slots[start : start + _ROWS_AT_ONCE])
        is_uniform = source.storage.kind == "list" and source.storage.example and all(map(is_record, rows))
        yield as_columns(rows) if is_uniform else rows


def _links(source: Ring, slots: np.ndarray, wanted: Episodes) -> Links:
    if not isinstance(source.writer, RoundRobinWriter):
        raise UsageError("The saved buffer has lost the order of time. Load it into one that samples single rows.")
    if source.episodes is not None and source.episodes.describe() == wanted.describe():
        return source.episodes.links_of(slots)
    episodes, ring, arena = wanted.unused_copy(), RoundRobinWriter(), Arena(len(slots))
    ring.attach(arena)
    episodes.attach(arena, ring)
    breaks = [row - source.writer.rows[0] for row in source.arena.notes.get("breaks", [])]
    for run in np.split(slots, [row for row in breaks if 0 < row < len(slots)]):
        episodes.forget_open()
        for rows in _chunks(source, run):
            if wanted.id_key is not None and column(rows, wanted.id_key) is None:
                raise UsageError(
                    f"replay.episodes.id_key: the saved rows have no column {wanted.id_key!r}, by which their "
                    "episodes could be pieced together. If they are one env's, in order, set id_key=None."
                )
            count = len(rows) if isinstance(rows, list) else trees.row_count(rows)
            segments = episodes.stretches(rows, [count - 1])
            # With ids, the rows may be several envs', so an episode's end leads nowhere.
            episodes.link(ring.rows[1] + np.arange(count), segments, across_resets=wanted.id_key is None)
            ring.commit(count)
    return episodes.links_of(np.arange(len(slots)))
