"""Stages that turn the model's actions into the env's. `revert` takes stored ones back for the learner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.connectors.base import ColumnStage
from pipeline.data.array_ops import as_operand, cast
from pipeline.data.spaces import Space
from pipeline.data.trees import Columns


class ActionStage(ColumnStage):
    def apply(self, columns: Columns) -> Columns:
        return columns | {"action": self.convert(columns["action"])}

    def convert(self, action: Any) -> Any:
        raise NotImplementedError

    def revert(self, action: Any) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class RescaleActions(ActionStage):
    """Maps flat actions from [-1, 1] to a Box. Unbounded dimensions are not scaled."""

    kind = "rescale_actions"

    def adapt(self, observation_space: Space, action_space: Any) -> tuple[Space, Space]:
        self.is_idle = not _is_float_box(action_space)
        if self.is_idle:
            return observation_space, action_space
        bounded, self._shape = bounded_dimensions(action_space), (-1, *action_space.shape)
        low = np.where(bounded, action_space.low.ravel(), -1.0).astype(np.float64)
        high = np.where(bounded, action_space.high.ravel(), 1.0).astype(np.float64)
        # With a row axis, one env's action needs no broadcasting, which costs twice as much as the rest.
        self._center = ((high + low) / 2).astype(np.float32)[None]
        self._radius = np.where(high > low, (high - low) / 2, 1.0).astype(np.float32)[None]
        limit = np.where(bounded, 1, np.inf).astype(np.float32)
        return observation_space, spaces.Box(-limit, limit)

    def convert(self, action: Any) -> Any:
        return (action * as_operand(self._radius, action) + as_operand(self._center, action)).reshape(self._shape)

    def revert(self, action: Any) -> Any:
        flat = cast(action.reshape(action.shape[0], -1), np.float32)
        return (flat - as_operand(self._center, flat)) / as_operand(self._radius, flat)


@dataclass(eq=False)
class ClipActions(ActionStage):
    """Gives flat actions a Box's shape and dtype, and keeps them within its bounds."""

    kind = "clip_actions"

    def adapt(self, observation_space: Space, action_space: Any) -> tuple[Space, Space]:
        self.is_idle = not _is_float_box(action_space)
        if self.is_idle:
            return observation_space, action_space
        self._low, self._high = action_space.low[None], action_space.high[None]  # As in `RescaleActions`.
        self._shape = (-1, *action_space.shape)
        return observation_space, spaces.Box(self._low.ravel(), self._high.ravel(), dtype=action_space.dtype)

    def convert(self, action: Any) -> Any:
        shaped = cast(action, self._low.dtype).reshape(self._shape)
        return shaped.clip(as_operand(self._low, shaped), as_operand(self._high, shaped))

    def revert(self, action: Any) -> Any:
        return cast(action.reshape(action.shape[0], -1), np.float32)


@dataclass(eq=False)
class ShiftActions(ActionStage):
    """Lets the model count a Discrete space's actions from 0, wherever they start."""

    kind = "shift_actions"

    def adapt(self, observation_space: Space, action_space: Any) -> tuple[Space, Space]:
        self._start = int(action_space.start) if isinstance(action_space, spaces.Discrete) else 0
        self.is_idle = self._start == 0
        return observation_space, action_space if self.is_idle else spaces.Discrete(action_space.n)

    def convert(self, action: Any) -> Any:
        return action + self._start

    def revert(self, action: Any) -> Any:
        return action - self._start


def bounded_dimensions(space: spaces.Box) -> np.ndarray:
    """Return a flat mask of the dimensions with finite bounds. Some envs write "unbounded" as the largest float32."""
    return np.ravel(np.maximum(np.abs(space.low), np.abs(space.high)).astype(np.float64) < 1e30)


def _is_float_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"
