"""The part of a replay buffer that training uses, so that a buffer in another process can take its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # A follower imports this module before it may import torch.
    import numpy as np

    from pipeline.data.batch import Batch
    from pipeline.data.trees import Columns


class ReplayHandle(Protocol):
    """Every `Replay` is one, and documents these members."""

    capacity: int

    @property
    def is_shared(self) -> bool: ...

    @property
    def outlives_process(self) -> bool: ...

    def __len__(self) -> int: ...

    def add_columns(self, batch: Batch) -> None: ...

    def extend(self, batch: Batch, trajectory_end_idx: Sequence[int] | None = None) -> np.ndarray: ...

    def end_episodes(self) -> None: ...

    def can_sample(self, batch_size: int) -> bool: ...

    def sample(self, batch_size: int) -> Any: ...

    def sample_with_info(self, batch_size: int) -> tuple[Any, Columns]: ...

    def set_step(self, env_step: int) -> None: ...

    def update_priorities(self, sample: Any, priorities: Any) -> None: ...
