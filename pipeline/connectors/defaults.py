"""The conversions that a pair of spaces needs. A flat float32 Box and a Discrete from 0 need none."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.batch import map_tensors
from pipeline.connectors.pipelines import Connectors
from pipeline.envs.spaces import Space, allocate, children, is_composite
from pipeline.trees import leaves


def default_connectors(observation_space: Space, action_space: Space, *, flatten: bool) -> Connectors:
    """With `flatten`, the model gets one float32 vector a row. Without, only floats become float32."""
    connectors = Connectors()
    example = allocate(observation_space, 1)
    if flatten:
        if not (isinstance(observation_space, spaces.Box) and example.ndim == 2 and example.dtype == np.float32):
            connectors.map_observations(partial(flatten_observations, observation_space))
    elif any(leaf.dtype.kind == "f" and leaf.dtype != np.float32 for _, leaf in leaves(example)):
        connectors.map_observations(partial(map_tensors, _float32_if_float))
    if isinstance(action_space, spaces.Box):
        scale = ActionScale(action_space)
        connectors.map_actions(scale.to_env, scale.to_model)
    elif isinstance(action_space, spaces.Discrete) and (start := int(action_space.start)):
        connectors.map_actions(partial(torch.add, other=start), partial(torch.sub, other=start))
    return connectors


def flatten_observations(space: Any, obs: Any) -> Tensor:
    """[rows, gymnasium.spaces.flatdim(space)], with discrete values one-hot."""
    if is_composite(space):
        return torch.cat([flatten_observations(child, obs[str(key)]) for key, child in children(space)], dim=1)
    flat: Tensor = obs.reshape(obs.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        codes = flat.long() - torch.as_tensor(np.ravel(space.start), device=flat.device)
        flat = torch.cat([torch.nn.functional.one_hot(codes[:, i], size) for i, size in enumerate(sizes)], dim=1)
    return flat.float()


def _float32_if_float(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def bounded_dimensions(space: spaces.Box) -> np.ndarray:
    """Flat mask. Some envs write "unbounded" as the largest float32."""
    return np.ravel(np.maximum(np.abs(space.low), np.abs(space.high)).astype(np.float64) < 1e30)


class ActionScale:
    """Maps the model's flat actions from [-1, 1] to a Box, and clips. Unbounded dimensions are not scaled."""

    def __init__(self, space: spaces.Box) -> None:
        bounded = bounded_dimensions(space)
        low = np.where(bounded, space.low.ravel(), -1.0).astype(np.float64)
        high = np.where(bounded, space.high.ravel(), 1.0).astype(np.float64)
        self._center = torch.tensor((high + low) / 2, dtype=torch.float32)
        self._radius = torch.tensor(np.where(high > low, (high - low) / 2, 1.0), dtype=torch.float32)
        self._low, self._high = torch.tensor(space.low), torch.tensor(space.high)

    def to_env(self, action: Tensor) -> Tensor:
        scaled = torch.addcmul(self._center, action.cpu(), self._radius).to(self._low.dtype)
        return scaled.reshape(-1, *self._low.shape).clamp_(self._low, self._high).to(action.device)

    def to_model(self, action: Tensor) -> Tensor:
        flat = action.reshape(action.shape[0], -1).float()
        return (flat - self._center.to(flat.device)) / self._radius.to(flat.device)
