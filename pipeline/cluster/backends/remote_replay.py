"""A replay buffer that lives in another process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pipeline.data.batch import Batch, column_names, to_arrays
from pipeline.data.trees import Columns
from pipeline.kernel.declarations import declare


@declare(state_name="replay")
class RemoteReplay:
    """A `ReplayHandle` that checkpoints can save. It reaches the buffer through `call(method, *arguments)`."""

    is_shared = outlives_process = False

    def __init__(self, capacity: int, call: Callable[..., Any]) -> None:
        self.capacity, self._call = capacity, call
        self._columns: set[str] = set()

    def __len__(self) -> int:
        return int(self._call("__len__"))

    def add_columns(self, batch: Batch) -> None:
        if not self._columns >= column_names(batch):
            self._call("add_columns", batch[:1].clone())
            self._columns.update(column_names(batch))

    def extend(self, batch: Batch, trajectory_end_idx: Sequence[int] | None = None) -> np.ndarray:
        return np.asarray(self._call("extend", to_arrays(batch), trajectory_end_idx))

    def end_episodes(self) -> None:
        self._call("end_episodes")

    def can_sample(self, batch_size: int) -> bool:
        return bool(self._call("can_sample", batch_size))

    def sample(self, batch_size: int) -> Any:
        return self._call("sample", batch_size)

    def sample_with_info(self, batch_size: int) -> tuple[Any, Columns]:
        sample, info = self._call("sample_with_info", batch_size)
        return sample, info

    def set_step(self, env_step: int) -> None:
        self._call("set_step", env_step)

    def update_priorities(self, sample: Any, priorities: Any) -> None:
        self._call("update_priorities", sample, priorities)

    def state_dict(self) -> Any:
        return self._call("state_dict")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call("load_state_dict", state)

    def frozen(self) -> AbstractContextManager[None]:
        return nullcontext()  # Its state arrives as a copy.
