"""A stock MLP as the kernels see it: offsets into one flat buffer of weights."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from pipeline.fused import kernels
from pipeline.fused.kernels import TILE

_ACTIVATIONS: dict[type[nn.Module], int] = {nn.Tanh: kernels.TANH, nn.ReLU: kernels.RELU}
f32 = np.float32


class FusedMLP:
    """`weights` is the buffer that the network's parameters are views of. `gradient` has the same layout."""

    def __init__(self, network: nn.Sequential, weights: Tensor, gradient: Tensor | None = None) -> None:
        modules: list[Any] = list(network)
        activations = [*(_ACTIVATIONS[type(module)] for module in modules[1::2]), kernels.IDENTITY]
        self._layout = np.array(
            [
                [
                    layer.in_features,
                    layer.out_features,
                    layer.weight.storage_offset(),
                    layer.bias.storage_offset(),
                    code,
                ]
                for layer, code in zip(modules[::2], activations, strict=True)
            ],
            np.int64,
        )
        self._inputs, self._outputs = modules[0].in_features, modules[-1].out_features
        self._weights = weights.numpy()
        self._gradient = None if gradient is None else gradient.numpy()
        # An odd number of cache lines, so that one feature's tiles do not compete for a cache set.
        self._tile_size = (int(self._layout[:, kernels.INPUTS].sum() + self._outputs) | 1) * TILE
        # Kernels hold the GIL, so threads can share this.
        self._scratch = _aligned(self._tile_size)
        self._tiles = self._deltas = self._scratch[:0]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """[rows, outputs], in a new array."""
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise self._wrong_width(inputs)
        x, out = np.ascontiguousarray(x, f32), np.empty((rows, self._outputs), f32)
        if rows == 1:
            kernels.forward_one_row(self._weights, self._layout, x, out, self._scratch)
        else:
            kernels.forward(self._weights, self._layout, x, out, self._scratch, 0)
        return out

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Like a call, and keeps what `backward` needs."""
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise self._wrong_width(inputs)
        if len(self._tiles) < (size := -(-rows // TILE) * self._tile_size):
            self._tiles, self._deltas = _aligned(size), _aligned(size)
        out = np.empty((rows, self._outputs), f32)
        kernels.forward(self._weights, self._layout, np.ascontiguousarray(x, f32), out, self._tiles, self._tile_size)
        return out

    def backward(self, out_gradient: np.ndarray) -> None:
        """Write the parameters' gradient, given that of the latest `forward`'s outputs."""
        kernels.backward(
            self._weights, self._gradient, self._layout, out_gradient, self._tiles, self._deltas, self._tile_size
        )

    def _wrong_width(self, inputs: int) -> ValueError:
        return ValueError(f"The network takes {self._inputs} features a row, but the observations have {inputs}.")


def _aligned(size: int) -> np.ndarray:
    """Starts on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + TILE, f32)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + size]
