"""Layers that explore through learned noise on their weights (Fortunato et al., 2018)."""

from collections.abc import Iterator, Sequence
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


def noise_size(*networks: nn.Module) -> int:
    """Count the random numbers that `noise` needs for these networks."""
    return sum(layer.in_features + layer.out_features for layer in _noisy_layers(networks))


def _noisy_layers(networks: Sequence[nn.Module]) -> list[NoisyLinear]:
    return [each for network in networks for each in network.modules() if isinstance(each, NoisyLinear)]


@contextmanager
def noise(source: np.random.Generator | Tensor | None, *networks: nn.Module) -> Iterator[None]:
    """Give each noisy layer of these networks one sample of noise, which applies inside the block.

    Args:
        source: A NumPy generator, or `noise_size` standard normal numbers. With None, torch draws them.
        networks: Those without noisy layers are not affected.
    """
    if layers := _noisy_layers(networks):
        sizes, device = (
            [size for each in layers for size in (each.in_features, each.out_features)],
            layers[0].weight.device,
        )
        if isinstance(source, np.random.Generator):
            source = to_device(source.standard_normal(sum(sizes), dtype=np.float32), device)
        draws = torch.randn(sum(sizes), device=device) if source is None else source
        factors = (draws.sign() * draws.abs().sqrt()).split(sizes)
        for at, layer in enumerate(layers):
            layer.factors = factors[2 * at], factors[2 * at + 1]
    try:
        yield
    finally:
        for layer in layers:
            layer.factors = None
