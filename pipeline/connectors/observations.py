"""Stages that change the form of observations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline import trees
from pipeline.connectors.stages import ObservationStage, cast
from pipeline.envs.spaces import Space, allocate, children, is_composite
from pipeline.trees import Tree


@dataclass(eq=False)
class Flatten(ObservationStage):
    """One float32 vector a row, with discrete values one-hot."""

    kind = "flatten"

    def adapt(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.input_space = space = observation_space
        self._is_box = isinstance(space, spaces.Box)
        self.is_idle = self._is_box and len(space.shape or ()) == 1 and space.dtype == np.float32
        return space if self.is_idle else unbounded((spaces.flatdim(space),)), action_space

    def convert(self, obs: Tree) -> Tree:
        return cast(obs.reshape(obs.shape[0], -1), np.float32) if self._is_box else _flattened(self.input_space, obs)


@dataclass(eq=False)
class Float32(ObservationStage):
    """Casts the floating-point parts of observations to float32."""

    kind = "float32"

    def adapt(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.input_space, example = observation_space, allocate(observation_space, 0)
        self._paths = {path for path, leaf in trees.leaves(example) if leaf.dtype in (np.float16, np.float64)}
        self.is_idle = not self._paths
        return map_spaces(observation_space, self._narrowed), action_space

    def convert(self, obs: Tree) -> Tree:
        return trees.map_with_paths(lambda path, leaf: cast(leaf, np.float32) if path in self._paths else leaf, obs)

    def _narrowed(self, path: str, space: Any) -> Space:
        if path not in self._paths:
            return space  # type: ignore[no-any-return]
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))


def unbounded(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def map_spaces(space: Space, function: Callable[[str, Any], Space], path: str = "") -> Space:
    """`function(path, leaf)` in place of each space that is neither a Dict nor a Tuple."""
    if not is_composite(space):
        return function(path, space)
    parts = [
        (key, map_spaces(child, function, f"{path}.{key}" if path else str(key))) for key, child in children(space)
    ]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in parts)


def _flattened(space: Any, obs: Any) -> Tensor:
    if is_composite(space):
        return torch.cat([_flattened(child, obs[str(key)]) for key, child in children(space)], dim=1)
    flat: Tensor = (obs if isinstance(obs, Tensor) else torch.tensor(obs)).reshape(obs.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        codes = flat.long() - torch.as_tensor(np.ravel(space.start), device=flat.device)
        flat = torch.cat([torch.nn.functional.one_hot(codes[:, i], size) for i, size in enumerate(sizes)], dim=1)
    return flat.float()
