"""Layers that explore through learned noise on their weights (Fortunato et al., 2018)."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.batch import to_device


class NoisyLinear(nn.Linear):
    """Has factorised noise inside `with noise(...)`, and is a plain layer outside."""

    def __init__(self, inputs: int, outputs: int, sigma: float = 0.5) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / inputs**0.5))
        self.factors: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        if self.factors is None:
            return output
        of_inputs, of_outputs = self.factors
        return output + nn.functional.linear(input * of_inputs, self.weight_sigma, self.bias_sigma) * of_outputs


@contextmanager
def noise(rng: np.random.Generator, *networks: nn.Module) -> Iterator[None]:
    """Draw noise once for each noisy layer of these networks, and apply it inside the block."""
    layers = [each for network in networks for each in network.modules() if isinstance(each, NoisyLinear)]
    for layer in layers:
        draw = rng.standard_normal(layer.in_features + layer.out_features, dtype=np.float32)
        factors = to_device(np.sign(draw) * np.sqrt(np.abs(draw)), layer.weight.device)
        layer.factors = factors[: layer.in_features], factors[layer.in_features :]
    try:
        yield
    finally:
        for layer in layers:
            layer.factors = None
