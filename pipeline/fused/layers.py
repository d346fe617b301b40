"""A stock MLP as the kernels see it: offsets into one flat buffer of weights."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from pipeline.fused import kernels
from pipeline.fused.kernels import TILE

_ACTIVATIONS: dict[type[nn.Module], int] = {nn.Tanh: kernels.TANH, nn.ReLU: kernels.RELU}
f32, i64 = np.dtype(np.float32), np.dtype(np.int64)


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
        self._outputs = modules[-1].out_features
        self._weights = weights.numpy()
        self._gradient = None if gradient is None else gradient.numpy()
        # An odd number of cache lines, so that one feature's tiles do not compete for a cache set.
        self._tile_size = (int(self._layout[:, kernels.INPUTS].sum() + self._outputs) | 1) * TILE
        # Kernels hold the GIL, so threads can share this.
        self._scratch = _aligned(self._tile_size)
        self._tiles = self._deltas = self._scratch[:0]
        self._out = self._out_gradient = np.empty((0, self._outputs), f32)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """[rows, outputs], in a new array."""
        out = np.empty((len(x), self._outputs), f32)
        kernels.forward(self._weights, self._layout, np.asarray(x, f32), self._scratch, 0, out)
        return out

    def argmax(self, x: np.ndarray, skip: int) -> np.ndarray:
        """`predict(x)[:, skip:].argmax(1)`, at half the cost."""
        best = np.empty(len(x), i64)
        kernels.argmax(self._weights, self._layout, np.ascontiguousarray(x, f32), self._scratch, skip, best)
        return best

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and an array to fill with their gradient before `backward`. The next call reuses both."""
        if len(x) != len(self._out):
            self._out, self._out_gradient = np.empty((2, len(x), self._outputs), f32)
            if len(self._tiles) < (size := -(-len(x) // TILE) * self._tile_size):
                self._tiles, self._deltas = _aligned(size), _aligned(size)
        kernels.forward(self._weights, self._layout, np.asarray(x, f32), self._tiles, self._tile_size, self._out)
        return self._out, self._out_gradient

    def backward(self) -> None:
        """Write the parameters' gradient."""
        kernels.backward(
            self._weights, self._gradient, self._layout, self._out_gradient, self._tiles, self._deltas, self._tile_size
        )


def _aligned(size: int) -> np.ndarray:
    """Starts on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + TILE, f32)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + size]
