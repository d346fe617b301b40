"""Coordinates a buffer's parts on one `Arena`. Every change to the buffer's content passes through here."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.kernel.errors import UsageError
from pipeline.replay.assembly import BufferParts, differences
from pipeline.replay.engine.arena import Arena
from pipeline.replay.episodes import Links, Segment
from pipeline.replay.part import CUSTOM, StatefulPart
from pipeline.replay.rows import Rows, Slots, deep_copy, merged, select
from pipeline.replay.samplers.base import Draw
from pipeline.replay.samplers.prioritized import PrioritizedSampler
from pipeline.replay.storages.tensors import TensorStorage
from pipeline.replay.writers import RoundRobinWriter
from pipeline.system.seeding import UniformStream

FORMAT_VERSION = 2  # Of `state_dict`. Version 1 named only built-in parts, and had no "own" and no "columns".
_CHANGING, _LOADING = 1, 2  # The values of `Arena.is_writing` during a change.
_NO_SLOTS = np.zeros(0, np.int64)


class Ring:
    """The slots of a buffer, with the storage and the indexes kept in agreement. Callers hold `arena.lock`."""

    def __init__(self, parts: BufferParts, arena: Arena, seed: int, *, shared: bool) -> None:
        self.parts, self.arena, self.capacity = parts, arena, parts.capacity
        self.storage, self.writer, self.sampler, self.unit = parts.storage, parts.writer, parts.sampler, parts.unit
        self.episodes = parts.episodes if parts.follow_episodes else None
        self.prioritized = self.sampler if isinstance(self.sampler, PrioritizedSampler) else None
        self.tracks_generations = self.prioritized is not None or self.writer.track_generations
        self._has_no_index = type(self.writer) is RoundRobinWriter and not (self.episodes or self.sampler.keeps_index)
        self._checks_draws = not self.sampler.is_built_in()
        self._stateful: list[StatefulPart] = [self.writer, self.sampler, self.unit]
        with arena.lock:
            if problem := differences(arena.notes.get("structure", parts.structure()), parts.structure()):
                raise UsageError(
                    f"replay.storage.path holds a buffer of another build: {problem}. Open it as it was built, or "
                    "choose another folder. To convert it, `save` it and `load` that."
                )
            if "structure" not in arena.notes:
                arena.note("structure", parts.structure())
            self.storage.attach(arena)
            storage_arrays = set(arena.arrays)
            self.writer.attach(arena)
            if self.episodes is not None:
                assert isinstance(self.writer, RoundRobinWriter)
                self.episodes.attach(arena, self.writer)
            self.sampler.attach(arena, self.writer, parts.episodes)
            self.unit.attach(arena)
            self._index_arrays = arena.arrays.keys() - storage_arrays
            self._seed, self._handles = seed, arena.counters("handles", 1)
            self._handles[0] *= shared
            self._begin_as_new_handle()
            if not shared:
                self.end_episodes()
            arena.on_torn_write, arena.on_fork = self._recover, self._begin_as_new_handle
            if isinstance(self.storage, TensorStorage):
                self._write(self.storage.data, self.capacity, [self.capacity - 1], in_place=True)

    def write(self, rows: Rows, count: int, lane_ends: Sequence[int]) -> np.ndarray:
        """Write rows that the storage has accepted, and return their slots. `lane_ends` has each env's last row."""
        if count <= self.capacity:
            return self._write(rows, count, lane_ends)
        self.inspect(rows, lane_ends)
        slots = []
        for start in range(0, count, self.capacity):  # In chunks, so that no write overwrites its own rows.
            index = np.arange(start, min(count, start + self.capacity))
            ends = [min(end, int(index[-1])) - start for end in lane_ends]
            slots.append(self._write(select(rows, index), len(index), ends))
        return np.concatenate(slots)

    def refill(self, chunks: Iterable[Rows], links: Links | None, priorities: np.ndarray | None) -> None:
        """Replace the rows by these, which fit and have been checked."""
        self.clear()
        self.arena.is_writing[0], written = _LOADING, [_NO_SLOTS]
        for chunk in chunks:
            rows, count = self.storage.accept(chunk)
            place, slots = self._reserve(rows, count)
            if (slots < 0).any():
                rows, place = select(rows, np.flatnonzero(slots >= 0)), slots[slots >= 0]
            if (slots >= 0).any():
                self.storage.write(place, rows)
            self.writer.commit(count)
            written.append(slots)
        slots = np.concatenate(written)
        if not isinstance(self.writer, RoundRobinWriter):  # It may have dropped rows, or put one in another's place.
            kept = np.sort(len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1])
            kept = kept[slots[kept] >= 0]
            slots, priorities = slots[kept], _pick(priorities, kept)
        if len(slots):
            if self.episodes is not None:
                assert links is not None
                self.episodes.set_links(slots, links)
            self.sampler.written(slots, priorities)
        self.arena.is_writing[0] = 0

    def end_episodes(self) -> None:
        if self.episodes is not None:
            self.episodes.forget_open()
        if isinstance(self.writer, RoundRobinWriter) and len(self.writer):
            # Episode ids may start over here, which `transfer` must know to rebuild episodes from ids.
            oldest, end = self.writer.rows
            breaks = [row for row in self.arena.notes.get("breaks", []) if oldest < row < end]
            self.arena.note("breaks", [*breaks[-1000:], end])

    def patch(self, slots: np.ndarray, columns: Rows) -> None:
        """Replace some columns of these different slots."""
        rows, _ = self.storage.accept(merged(self.storage.read(slots), columns))
        self.arena.is_writing[0] = _CHANGING
        self.storage.write(slots, rows)
        self.arena.is_writing[0] = 0

    def draw(self, batch_size: int) -> tuple[Rows, Draw]:
        if len(self.writer) == 0:
            raise UsageError("The replay buffer is empty. Write to it, with data_pusher or extend, before sampling.")
        if not self.sampler.keeps_index:
            draw = self.sampler.draw(batch_size, self.stream)
        else:
            self.arena.is_writing[0] = _CHANGING  # Some samplers change their index as they draw.
            try:
                draw = self.sampler.draw(batch_size, self.stream)
            finally:
                self.arena.is_writing[0] = 0
        if self._checks_draws:
            self._check_draw(draw)
        return self.expand(draw), draw

    def expand(self, draw: Draw) -> Rows:
        """Read the rows that the unit makes of these anchors, and complete the draw's info."""
        rows = self.unit.gather(draw, self.storage, self.parts.episodes)
        if "learning_mask" in draw.info and "learning_mask" in self.storage.example:
            draw.info["learning_mask"] &= np.asarray(self.storage.column("learning_mask", draw.slots), bool)
        if self.tracks_generations:
            draw.info["index_generation"] = self.writer.generations(draw.slots)
            if "anchor_index" in draw.info:
                draw.info["anchor_index_generation"] = self.writer.generations(draw.info["anchor_index"])
        return rows

    def update_priorities(self, sample: Any, priorities: ArrayLike | None) -> None:
        assert self.prioritized is not None
        self.arena.is_writing[0] = _CHANGING
        try:
            self.prioritized.update(sample, priorities)
        finally:
            self.arena.is_writing[0] = 0

    def clear(self) -> None:
        self.arena.is_writing[0] = _CHANGING
        self.writer.clear()
        self._rebuild(_NO_SLOTS)

    def state_dict(self) -> dict[str, Any]:
        used = self.writer.used_slots
        return {
            "format_version": FORMAT_VERSION,
            "parts": self.parts.describe(),
            "memory": self.arena.state_dict(used),
            "storage": self.storage.state_dict(used),
            "columns": self.storage.example if self.storage.kind == CUSTOM else None,
            "own": self.own_states(),
            "episodes": None if self.episodes is None else self.episodes.state_dict(),
            "env_step": 0 if self.prioritized is None else self.prioritized.env_step,
        }

    def own_states(self) -> dict[str, Any]:
        """Return by role the state that parts keep outside the arena."""
        return {part.role: state for part in self._stateful if (state := part.state_dict()) is not None}

    def load_own_states(self, states: dict[str, Any]) -> None:
        for part in self._stateful:
            if part.role in states:
                part.load_state_dict(deep_copy(states[part.role]))

    def differences_from(self, state: dict[str, Any]) -> str:
        if problem := differences(state["memory"]["notes"]["structure"], self.parts.structure()):
            return problem
        for name, saved in state["memory"]["arrays"].items():  # A part would be left holding the array that it had.
            if name in self._index_arrays and (shape := list(self.arena.arrays[name].shape)) != saved["shape"]:
                return f"the array {name!r} has the shape {shape}, but had {saved['shape']}"
        return ""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.arena.is_writing[0] = _LOADING
        self.arena.load_state_dict(state["memory"], self.writer.used_slots)
        if (columns := state.get("columns")) is not None:
            self.storage.forget_columns()
            if columns:
                self.storage.add_columns(columns)
        self.storage.load_state_dict(state["storage"])
        self.load_own_states(state.get("own", {}))
        if self.episodes is not None:
            self.episodes.load_state_dict(state["episodes"])
        if self.prioritized is not None:
            self.prioritized.env_step = state["env_step"]
        self.arena.is_writing[0] = 0

    def inspect(self, rows: Rows, lane_ends: Sequence[int]) -> tuple[list[Segment] | None, np.ndarray | None]:
        """Run every check that can refuse a write, and return its segments and priorities. Nothing is changed."""
        self.writer.check(rows)
        segments = None if self.episodes is None else self.episodes.stretches(rows, lane_ends)
        return segments, None if self.prioritized is None else self.prioritized.priorities_in(rows)

    def _write(self, rows: Rows, count: int, lane_ends: Sequence[int], in_place: bool = False) -> np.ndarray:
        segments, priorities = (None, None) if self._has_no_index else self.inspect(rows, lane_ends)
        self.arena.is_writing[0] = _CHANGING
        place, slots = self._reserve(rows, count)
        placed = slots
        if not self._has_no_index and (slots < 0).any():
            admitted = np.flatnonzero(slots >= 0)
            rows, priorities, place = select(rows, admitted), _pick(priorities, admitted), slots[admitted]
            placed = place
        if len(placed) and not in_place:
            self.storage.write(place, rows)
        if self.episodes is not None:
            assert segments is not None
            orphans = self.episodes.successors(slots)
            self.episodes.link(slots, segments)
        self.writer.commit(count)
        if len(placed) and self.sampler.keeps_index:
            self.sampler.written(placed, priorities)
            if self.episodes is not None and len(orphans):
                self.sampler.orphaned(orphans)
        self.arena.is_writing[0] = 0
        return slots

    def _reserve(self, rows: Rows, count: int) -> tuple[Slots, np.ndarray]:
        """Return the rows' slots as the writer gives them, and as an array."""
        place = self.writer.reserve(rows, count)
        return place, np.arange(place.start, place.stop) if type(place) is slice else np.asarray(place)

    def _check_draw(self, draw: Draw) -> None:
        """Refuse a user's draw of empty slots, which would be learned from as rows of zeros."""
        method = f"{type(self.sampler).__name__}.draw"
        if not isinstance(draw, Draw):
            raise UsageError(f"{method} must return Draw(slots), but returned a {type(draw).__name__}.")
        slots = np.asarray(draw.slots)
        if slots.ndim != 1 or slots.dtype.kind not in "iu":
            raise UsageError(f"{method} must give its slots as a flat array of integers, but gave {slots!r:.80}.")
        draw.slots = slots = slots.astype(np.int64, copy=False)
        is_empty = (slots < 0) | (slots >= self.capacity)
        if is_empty.any() or (is_empty := self.writer.generations(slots) < 0).any():
            raise UsageError(
                f"{method} chose slot {slots[is_empty][0]}, which holds no row. Take slots from the slots_at, "
                "slots_by_age or live_slots of self.writer."
            )

    def _begin_as_new_handle(self) -> None:
        """Each process that shares the rows samples with a stream of its own."""
        number, self._handles[0] = self._handles[0], self._handles[0] + 1
        self.stream = UniformStream(self._seed, f"replay {number}" if number else "replay")
        if self.episodes is not None:
            self.episodes.forget_open()

    def _recover(self) -> None:
        """Repair the buffer after a process died in a write: rebuild the indexes from the rows that are whole."""
        if not isinstance(self.writer, RoundRobinWriter) or self.arena.is_writing[0] == _LOADING:
            raise UsageError(
                "A process died while it changed this replay buffer, and whole rows can't be told from torn ones. "
                "Load a saved copy into it, or delete its folder."
            )
        self._rebuild(self.writer.live_slots())

    def _rebuild(self, slots: np.ndarray) -> None:
        self.storage.keep_only(slots)
        if self.episodes is not None:
            self.episodes.keep_only(slots)
        self.sampler.clear()
        if len(slots):
            self.sampler.written(slots, None if self.prioritized is None else self.prioritized.priorities[slots])
        self.arena.is_writing[0] = 0


def _pick(values: np.ndarray | None, index: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[index]
