"""A stock MLP as the kernels see it: offsets into one flat buffer of weights."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from pipeline.fused import kernels
from pipeline.fused.kernels import TILE

_ACTIVATIONS: dict[type[nn.Module], int] = {nn.Tanh: kernels.TANH, nn.ReLU: kernels.RELU}
f32 = np.dtype(np.float32)
_NO_GRADIENT, _NO_INPUTS = np.empty(0, f32), np.empty((0, 0), f32)
_LINE = 16  # Floats in a cache line. One more between tiles keeps a feature's from competing for a cache set.


class FusedMLP:
    """`weights` is the buffer that the network's parameters are views of. `gradient` has the same layout."""

    def __init__(self, network: nn.Module, weights: Tensor, gradient: Tensor | None = None) -> None:
        modules: list[Any] = list(network.children())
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
        self._gradient = _NO_GRADIENT if gradient is None else gradient.numpy()
        self._tile_size = int(self._layout[:, kernels.INPUTS].sum() + self._outputs) * TILE + _LINE
        # `predict` holds the GIL, so threads can share this.
        self._one_tile = _aligned(self._tile_size)
        self._packed = _aligned(max(layer.weight.numel() for layer in modules[::2]))
        self._live = np.zeros(self._layout[:, kernels.OUTPUTS].max(), np.int64)
        self._tiles = self._scratch = self._one_tile[:0]
        self._out = self.out_gradient = np.empty((0, self._outputs), f32)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs [rows, outputs] in a new array, and keep nothing for `backward`."""
        out = np.empty((len(x), self._outputs), f32)
        kernels.predict(self._weights, self._layout, _as_input(x), self._one_tile, out)
        return out

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs, which the next call overwrites. Fill `out_gradient` before going backward, once."""
        if len(x) != len(self._out):
            self._out, self.out_gradient = np.empty((2, len(x), self._outputs), f32)
            if len(self._tiles) < (tiles := -(-len(x) // TILE)) * self._tile_size:
                self._tiles = _aligned(tiles * self._tile_size)
                self._scratch = _aligned(max(self._tile_size, tiles * TILE * TILE))
        tile_stride = self._tile_size if len(self._gradient) else 0
        kernels.forward(self._weights, self._layout, _as_input(x), self._tiles, tile_stride, self._out)
        return self._out

    def backward(self) -> None:
        """Write the parameters' gradient."""
        self._backward(self._gradient, _NO_INPUTS)

    def input_gradient(self, count: int) -> np.ndarray:
        """Return the gradient of the last `count` inputs, [rows, count]."""
        self._backward(_NO_GRADIENT, found := np.empty((len(self._out), count), f32))
        return found

    def _backward(self, gradient: np.ndarray, of_inputs: np.ndarray) -> None:
        room = self._tiles, self._tile_size, self._scratch, self._packed, self._live
        kernels.backward(self._weights, gradient, self._layout, self.out_gradient, of_inputs, *room)


def _as_input(x: np.ndarray) -> np.ndarray:
    return x if x.dtype is f32 and x.flags.carray else np.array(x, f32, order="C")


def _aligned(size: int) -> np.ndarray:
    """Allocate floats that start on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + _LINE, f32)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + size]
