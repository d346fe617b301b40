"""The replay buffer, which joins the four parts."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Self

from pipeline import trees
from pipeline.batch import Batch, check_end_idx, column_names, to_arrays
from pipeline.config.loading import completed
from pipeline.errors import UsageError
from pipeline.replay.lanes import Lanes
from pipeline.replay.samplers import UniformSampler
from pipeline.replay.storages import ArrayStorage
from pipeline.replay.units import NStep, Transition
from pipeline.replay.writers import RingWriter
from pipeline.seeding import UniformStream


class ReplayBuffer:
    """A ring of `size` rows, sampled uniformly with a random stream of its own."""

    def __init__(self, size: int, *, seed: int = 0) -> None:
        if size < 1 or size != int(size):
            raise UsageError(f"A replay buffer's size is a whole number of rows above 0, but got {size!r}.")
        self.capacity = int(size)
        self.storage = ArrayStorage(self.capacity)
        self.writer = RingWriter(self.capacity)
        self.sampler = UniformSampler()
        self.unit: Transition | NStep = Transition()
        try:
            self.lanes = Lanes(self.capacity)
        except MemoryError:
            raise UsageError(f"replay.size: {self.capacity:,} rows do not fit in memory. Lower it.") from None
        self._stream = UniformStream(seed, "replay")

    @classmethod
    def from_config(cls, cfg: Any) -> Self:
        """A buffer of `cfg.replay.size` rows, whose samples span `cfg.policy.nstep` steps."""
        cfg = completed(cfg)
        if "replay" not in cfg:
            raise UsageError(f"{cfg.policy.type} has no replay settings. Build the buffer as ReplayBuffer(size).")
        buffer = cls(cfg.replay.size, seed=cfg.seed)
        if cfg.policy.nstep > 1:
            buffer.unit = NStep(cfg.policy.nstep, cfg.policy.gamma)
        return buffer

    def __len__(self) -> int:
        return len(self.writer)

    def extend(self, batch: Batch, trajectory_end_idx: Sequence[int] | None = None) -> None:
        """Copy rows in. Env i's rows end at `trajectory_end_idx[i]`; without it, all are env 0's.

        Columns that no earlier write had are refused, unless `add_columns` has made room for them.
        """
        rows = to_arrays(batch)
        count = trees.row_count(rows)
        if count == 0:
            return
        lane_ends = check_end_idx(trajectory_end_idx, count)
        self.storage.check(rows, count)
        if count <= self.capacity:
            self._write(rows, lane_ends)
            return
        for start in range(0, count, self.capacity):  # In pieces, so that no write laps itself.
            stop = min(count, start + self.capacity)
            piece = trees.map_leaves(itemgetter(slice(start, stop)), rows)
            self._write(piece, [min(end, stop - 1) - start for end in lane_ends])

    def add_columns(self, batch: Batch) -> None:
        """Make room for those columns of `batch` that are new. Rows already stored get zeros."""
        if self.storage.columns and not self.storage.columns.keys() >= column_names(batch):
            self.storage.add_columns(to_arrays(batch))

    def sample(self, batch_size: int) -> Batch:
        stored = len(self.writer)
        if stored == 0:
            raise UsageError("The replay buffer is empty. Write to it, with data_pusher or extend, before sampling.")
        anchors = self.sampler.draw(batch_size, stored, self._stream)
        return Batch(self.unit.gather(anchors, self.storage, self.lanes))

    def _write(self, rows: trees.Columns, lane_ends: Sequence[int]) -> None:
        first_row = self.writer.written
        slots = self.writer.reserve(lane_ends[-1] + 1)
        self.storage.write(slots, rows)
        self.lanes.link(slots, first_row, lane_ends)
