"""The random streams of a `BatchedEnv` that works on tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.array_ops import cast
from pipeline.data.devices import why_missing
from pipeline.data.placement import placed
from pipeline.envs.batched.random_streams import GOLDEN, MIXERS, RandomStreams, Size
from pipeline.kernel.errors import ConfigError


class TensorStreams(RandomStreams):
    """Draws the numbers of `RandomStreams` on a device, as float32 or int64, and never makes the host wait."""

    def __init__(self, count: int, device: torch.device | str) -> None:
        if reason := why_missing(torch.device(device)):
            raise ConfigError(f"env.device: the env asks for {str(device)!r}, but {reason}.")
        self.device = torch.empty(0, device=device).device  # With its index, as a tensor reports it.
        super().__init__(count)

    def seed(self, seeds: Sequence[int]) -> None:
        super().seed(seeds)
        self._device_keys = self.converted(self._keys.view(np.int64))

    def converted(self, values: Any) -> Any:
        return values if isinstance(values, int | float) else placed(values, self.device)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Size = ()) -> Any:
        return self._exact_uniform(low, high, size).float()

    def normal(self, mean: Any = 0.0, std: Any = 1.0, size: Size = ()) -> Any:
        # A float32 in place of the float64 can round up to 1.
        radius = (-2 * (-self._exact_uniform(0, 1, size)).log1p().clamp(min=math.log(2**-53))).sqrt()
        wave = self._exact_uniform(0, 2 * math.pi, size).cos()
        return (self.converted(mean) + self.converted(std) * radius * wave).float()

    def integers(self, low: int, high: int, size: Size = ()) -> Any:
        return self._exact_uniform(low, high, size).floor().long().clamp(max=high - 1)

    def _exact_uniform(self, low: Any, high: Any, size: Size) -> Tensor:
        shape, counts = self._take_counts(size)
        bits = _mixed(self._device_keys + self.converted(counts.view(np.int64)))
        unit = cast(_shifted(bits, 11), np.float64).reshape(-1, *shape) * 2.0**-53
        low, high = self.converted(low), self.converted(high)
        drawn: Tensor = low + unit * (high - low)
        return drawn


def _mixed(values: Tensor) -> Tensor:
    """SplitMix64 on int64, whose products wrap around to the same bits as those of uint64."""
    values = (values + 1) * (GOLDEN - 2**64)
    for shift, factor in zip((30, 27), MIXERS, strict=True):
        values = (values ^ _shifted(values, shift)) * (factor - 2**64)
    return values ^ _shifted(values, 31)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """Shift right as if there were no sign."""
    return (values >> bits) & ((1 << 64 - bits) - 1)
