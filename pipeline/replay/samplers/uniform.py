"""Which stored rows anchor a sample: the base, and the samplers that treat all rows alike."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeline.data.trees import Columns
from pipeline.kernel.errors import UsageError
from pipeline.replay.engine.arena import Memory
from pipeline.replay.engine.sum_tree import SumTree
from pipeline.replay.episodes import Episodes
from pipeline.replay.part import Part
from pipeline.system.seeding import UniformStream


@dataclass(slots=True)
class Draw:
    slots: np.ndarray
    info: Columns  # What the sample gets beside the stored columns.
    time_steps: int = 0  # If set, the sample is [slices, time_steps].
    ends_epoch: bool = False


@dataclass(eq=False)
class Sampler(Part, ABC):
    follows_episodes: ClassVar[bool] = False
    keeps_index: ClassVar[bool] = True

    def attach(self, memory: Memory, writer: Any, episodes: Episodes) -> None:
        self._writer, self._episodes = writer, episodes

    def written(self, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        """These slots hold new rows."""

    def orphaned(self, slots: np.ndarray) -> None:
        """The rows before these in their episodes were overwritten."""

    def clear(self) -> None:
        pass

    def check_batch_size(self, batch_size: int) -> None:
        """Refuse a size that it could never serve."""

    def can_draw(self, batch_size: int) -> bool:
        return len(self._writer) >= batch_size

    @abstractmethod
    def draw(self, batch_size: int, stream: UniformStream) -> Draw: ...

    def structure(self) -> dict[str, Any]:
        """The settings that shape its index. A saved index serves only a sampler with the same ones."""
        return {"type": self.kind}


@dataclass(eq=False)
class UniformSampler(Sampler):
    """Every stored row is equally likely, with replacement."""

    kind = "uniform"
    keeps_index = False

    def draw(self, batch_size: int, stream: UniformStream) -> Draw:
        scaled: np.ndarray = stream.take(batch_size) * float(len(self._writer))
        return Draw(self._writer.slots_at(scaled.astype(np.int64)), {})


class Epochs:
    """Serves each of a set of slots once, and then begins anew. Slots that join are served in the current epoch."""

    def __init__(self, memory: Memory, shuffle: bool, drop_last: bool) -> None:
        self._trees = SumTree(memory, "epoch.even"), SumTree(memory, "epoch.odd")
        self._number = memory.counters("epoch.number", 1)
        self._shuffle, self._drop_last = shuffle, drop_last

    def __len__(self) -> int:
        return int(self._trees[0].total + self._trees[1].total)

    def update(self, slots: np.ndarray, are_members: Any, *, are_new: bool) -> None:
        waiting, served = self._in_order()
        were_served = np.zeros(len(slots), bool) if are_new else served.weights[slots] > 0
        served.set(slots, were_served & are_members)
        waiting.set(slots, ~were_served & are_members)

    def take(self, count: int, stream: UniformStream) -> tuple[np.ndarray, bool]:
        """`count` slots, or the fewer that the epoch has left; and whether they end it."""
        if self._drop_last and count > len(self):
            raise UsageError(
                f"drop_last leaves nothing to sample: a batch takes {count}, but the buffer has {len(self)}. "
                "Write more, lower the batch size, or turn drop_last off."
            )
        self._end_if_below(count if self._drop_last else 1)
        waiting, served = self._in_order()
        drawn = min(count, int(waiting.total))
        slots = waiting.pop(stream.take(drawn) if self._shuffle else np.zeros(drawn))
        served.set(slots, 1.0)
        return slots, self._end_if_below(count if self._drop_last else 1)

    def clear(self) -> None:
        for tree in self._trees:
            tree.clear()

    def _end_if_below(self, needed: int) -> bool:
        waiting, served = self._in_order()
        if waiting.total >= needed:
            return False
        served.set(waiting.pop(np.zeros(int(waiting.total))), 1.0)
        self._number[0] += 1  # The trees swap roles, so a new epoch costs nothing.
        return True

    def _in_order(self) -> tuple[SumTree, SumTree]:
        parity = self._number[0] % 2
        return self._trees[parity], self._trees[1 - parity]


@dataclass(eq=False)
class SamplerWithoutReplacement(Sampler):
    """Each row once an epoch, shuffled or in slot order. An epoch's last batch is short, unless it is dropped."""

    kind = "without_replacement"
    shuffle: bool = True
    drop_last: bool = False

    def attach(self, memory: Memory, writer: Any, episodes: Episodes) -> None:
        super().attach(memory, writer, episodes)
        self._epochs = Epochs(memory, self.shuffle, self.drop_last)

    def written(self, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        self._epochs.update(slots, True, are_new=True)

    def clear(self) -> None:
        self._epochs.clear()

    def draw(self, batch_size: int, stream: UniformStream) -> Draw:
        slots, ends_epoch = self._epochs.take(batch_size, stream)
        return Draw(slots, {}, ends_epoch=ends_epoch)


@dataclass(eq=False)
class ConsumingSampler(Sampler):
    """Uniform, with no repeats in a batch. A row leaves the buffer once it was sampled `max_sample_count` times."""

    kind = "consuming"
    max_sample_count: int = 1

    def __post_init__(self) -> None:
        self._require_whole(1, "max_sample_count")

    def attach(self, memory: Memory, writer: Any, episodes: Episodes) -> None:
        super().attach(memory, writer, episodes)
        self._live = SumTree(memory, "consuming")
        self._times_sampled = memory.per_slot("consuming.counts", np.int32)

    def written(self, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        self._times_sampled[slots] = 0
        self._live.set(slots, 1.0)

    def clear(self) -> None:
        self._live.clear()

    def draw(self, batch_size: int, stream: UniformStream) -> Draw:
        slots = self._live.pop(stream.take(min(batch_size, len(self._writer))))
        self._times_sampled[slots] += 1
        are_spent = self._times_sampled[slots] >= self.max_sample_count
        self._live.set(slots, ~are_spent)
        self._writer.retire(slots[are_spent])
        return Draw(slots, {}, ends_epoch=len(self._writer) == 0)
