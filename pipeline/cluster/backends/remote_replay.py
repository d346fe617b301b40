"""A replay buffer that lives in another process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pipeline.data.batch import Batch, column_names, to_arrays
from pipeline.kernel.declarations import declare


@declare(state_name="replay")
class RemoteReplay:
    """What `data_pusher`, the fetcher and a checkpoint need of `buffer`, through `call(method, *arguments)`."""

    outlives_process = False

    def __init__(self, buffer: Any, call: Callable[..., Any]) -> None:
        self._call, self.capacity = call, buffer.capacity
        self._columns: set[str] = set()

    def __len__(self) -> int:
        return int(self._call("__len__"))

    def add_columns(self, batch: Batch) -> None:
        if not self._columns >= column_names(batch):
            self._call("add_columns", batch[:1].clone())
            self._columns.update(column_names(batch))

    def extend(self, batch: Batch, trajectory_end_idx: Sequence[int] | None = None) -> np.ndarray:
        return np.asarray(self._call("extend", to_arrays(batch), trajectory_end_idx))

    def frozen(self) -> AbstractContextManager[None]:
        return nullcontext()  # Its state arrives as a copy.

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(name)
        return lambda *arguments: self._call(name, *arguments)


_FORWARDED = (
    "can_sample",
    "sample",
    "sample_with_info",
    "set_step",
    "update_priorities",
    "state_dict",
    "load_state_dict",
)
