"""The base class of all samplers, and what they return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeline.data.trees import Columns
from pipeline.replay.engine.arena import Arena
from pipeline.replay.episodes import Episodes
from pipeline.replay.part import BufferPart
from pipeline.replay.writers import Writer
from pipeline.system.seeding import UniformStream


@dataclass(slots=True)
class Draw:
    slots: np.ndarray
    info: Columns  # What the sample gets beside the stored columns.
    time_steps: int = 0  # If set, the sample is [slices, time_steps].
    ends_epoch: bool = False


@dataclass(eq=False)
class Sampler(BufferPart, ABC):
    follows_episodes: ClassVar[bool] = False
    keeps_index: ClassVar[bool] = True

    @property
    def has_time_axis(self) -> bool:
        """Whether its samples have the shape [slices, time, ...]."""
        return False

    def attach(self, memory: Arena, writer: Writer, episodes: Episodes) -> None:
        self._writer, self._episodes = writer, episodes

    def written(self, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        """Index the new rows in these slots."""

    def orphaned(self, slots: np.ndarray) -> None:
        """Update the index for rows whose predecessors in their episodes were overwritten."""

    def clear(self) -> None:
        pass

    def check_batch_size(self, batch_size: int) -> None:
        """Refuse a batch size that the sampler could never serve."""

    def can_draw(self, batch_size: int) -> bool:
        return len(self._writer) >= batch_size

    @abstractmethod
    def draw(self, batch_size: int, stream: UniformStream) -> Draw: ...

    def structure(self) -> dict[str, Any]:
        """Return the settings that shape the sampler's index. A saved index serves only the same settings."""
        return {"type": self.kind}
