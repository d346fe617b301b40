"""What a stage is."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from pipeline.data import trees
from pipeline.data.batch import Batch, to_dict
from pipeline.data.spaces import Space
from pipeline.data.trees import Columns, Tree
from pipeline.kernel.errors import UsageError


class Connector:
    """The base for a stage of your own: a callable from a `Batch` to a `Batch`. docs/connectors.md has the rest."""

    kind: ClassVar[str | None] = None  # A stock stage's `type` in a config.
    is_idle = False  # For the spaces at hand it changes nothing, so it is not called.
    needs_reward = False  # Acting needs the reward of the step before.
    spec: dict[str, Any] | None = None  # What it was built from, if that was a config.

    @property
    def name(self) -> str:
        return type(self).__name__

    def adapt(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        """Given the spaces on the env's side of this stage, those on the model's side."""
        return observation_space, action_space

    def __call__(self, batch: Batch) -> Any:
        raise NotImplementedError(f"{self.name} needs a __call__(batch).")

    def apply(self, columns: Columns) -> Columns:
        """The same on a dict of arrays or tensors, as pipelines pass them."""
        return on_a_copy(self, columns)

    def describe(self) -> dict[str, Any] | None:
        """What it can be built from again, if that is known."""
        if self.spec is None and dataclasses.is_dataclass(self) and "kind" in vars(type(self)):
            return {"type": self.kind, **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)}}
        return self.spec


class Function(Connector):
    """Makes a stage of any callable."""

    def __init__(self, function: Callable[[Batch], Any]) -> None:
        self.function = function
        for method in ("inverse", "update", "state_dict", "load_state_dict"):
            if hasattr(function, method):
                setattr(self, method, getattr(function, method))

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, batch: Batch) -> Any:
        return self.function(batch)


class ColumnStage(Connector):
    """A stock stage. It takes arrays as well as tensors, so the fused path does without torch."""

    def __call__(self, batch: Batch) -> Any:
        return Batch(self.apply(to_dict(batch)))

    def apply(self, columns: Columns) -> Columns:
        raise NotImplementedError


class ObservationStage(ColumnStage):
    input_space: Space | None = None

    def apply(self, columns: Columns) -> Columns:
        if self.input_space is None:
            raise UsageError(f"{self.name} needs the spaces first: call Connectors.bind, or its own adapt.")
        return columns | {name: self.convert(columns[name]) for name in ("obs", "next_obs") if name in columns}

    def convert(self, obs: Tree) -> Tree:
        raise NotImplementedError


def on_a_copy(function: Callable[[Batch], Any], columns: Columns) -> Columns:
    """A user's function may write into its batch, which must not reach what is being recorded."""
    batch = Batch(trees.map_leaves(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf.clone(), columns))
    result = function(batch)
    if not isinstance(result, Batch | dict | None):
        raise UsageError(f"A connector stage returns a Batch, but {function!r} returned a {type(result).__name__}.")
    return to_dict(batch if result is None else Batch(result))
