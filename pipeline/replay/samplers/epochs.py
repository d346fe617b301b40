"""The bookkeeping for sampling without replacement."""

import numpy as np

from pipeline.kernel.errors import UsageError
from pipeline.replay.engine.arena import Arena
from pipeline.replay.engine.sum_tree import SumTree
from pipeline.system.seeding import UniformStream


class Epochs:
    """Serves each of a set of slots once, and then begins anew. Slots that join are served in the current epoch."""

    def __init__(self, arena: Arena, shuffle: bool, drop_last: bool) -> None:
        self._trees = SumTree(arena, "epoch.even"), SumTree(arena, "epoch.odd")
        self._number = arena.counters("epoch.number", 1)
        self._shuffle, self._drop_last = shuffle, drop_last

    def __len__(self) -> int:
        return int(self._trees[0].total + self._trees[1].total)

    def update(self, slots: np.ndarray, are_members: np.ndarray | bool, *, are_new: bool) -> None:
        waiting, served = self._in_order()
        were_served = np.zeros(len(slots), bool) if are_new else served.weights[slots] > 0
        served.set(slots, were_served & are_members)
        waiting.set(slots, ~were_served & are_members)

    def take(self, count: int, stream: UniformStream) -> tuple[np.ndarray, bool]:
        """Return `count` slots, or all that the epoch has left, and whether they end the epoch."""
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
