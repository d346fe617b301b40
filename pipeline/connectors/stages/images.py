"""Which parts of an observation are images, and where their channels lie."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from pipeline.data.array_ops import cast
from pipeline.data.spaces import Space


def is_image(space: Space) -> bool:
    """An image is at least 5 x 5. Without channels it could be a stack of vectors, so it needs uint8 or 20 x 20."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(shape := space.shape) < 2:
        return False
    if len(shape) == 2:
        return min(shape) >= (5 if space.dtype == np.uint8 else 20)
    return min(shape[-3:-1] if _has_channels_last(shape) else shape[-2:]) >= 5


def channels_first(images: Any) -> Any:
    """Return [rows, channels, height, width] in uint8 or float32. Leading axes, such as frames, become channels."""
    if _has_channels_last(images.shape[1:]):
        images = np.moveaxis(images, -1, -3) if type(images) is np.ndarray else images.movedim(-1, -3)
    images = images.reshape(images.shape[0], -1, *images.shape[-2:])
    return images if images.dtype in (np.uint8, torch.uint8) else cast(images, np.float32)


def channels_first_space(space: Any) -> spaces.Box:
    bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (np.zeros(space.shape), np.ones(space.shape))
    with np.errstate(over="ignore"):
        low, high = (channels_first(bound[None])[0] for bound in bounds)
    return spaces.Box(low, high, dtype=low.dtype)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Height and width are taken to be the two adjacent axes that are equal, or else the two larger ones."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)
