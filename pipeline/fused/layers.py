"""Forward and backward passes of an MLP, on NumPy views of its torch weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from pipeline.fused.jit import kernel

_IDENTITY, _TANH, _RELU = 0, 1, 2
_CODES: dict[type[nn.Module], int] = {nn.Tanh: _TANH, nn.ReLU: _RELU}
_MAX_WORKSPACES = 8
f32 = np.float32


@kernel("f4(f4)")
def _tanh(x: Any) -> Any:
    """A rational fit on [-9, 9], good to 3e-7 in float32. Unlike libm's tanh, it vectorises."""
    x = f32(9) if x > f32(9) else (f32(-9) if x < f32(-9) else x)
    z = x * x
    p = f32(1.338397369e-1) + z * (f32(3.498988240e-3) + z * (f32(2.066113288e-5) + z * f32(1.341964048e-8)))
    q = f32(4.671729517e-1) + z * (f32(2.589017660e-2) + z * (f32(3.291025528e-4) + z * f32(7.804655507e-7)))
    return x * (f32(1) + z * p) / (f32(1) + z * q)


@kernel("void(f4[:, ::1], f4[::1], i8)")
def _add_bias_and_activate(out: np.ndarray, bias: np.ndarray, activation: int) -> None:
    rows, width = out.shape
    for i in range(rows):
        row = out[i]
        if activation == _TANH:
            for j in range(width):
                row[j] = _tanh(row[j] + bias[j])
        elif activation == _RELU:
            for j in range(width):
                total = row[j] + bias[j]
                row[j] = f32(0) if total < f32(0) else total  # This way round, NaN passes.
        else:
            for j in range(width):
                row[j] += bias[j]


@kernel("void(f4[:, ::1], f4[:, ::1], f4[::1], i8)")
def _through_activation(gradient: np.ndarray, out: np.ndarray, bias_gradient: np.ndarray, activation: int) -> None:
    rows, width = gradient.shape
    for j in range(width):
        bias_gradient[j] = 0
    for i in range(rows):
        row, y = gradient[i], out[i]
        if activation == _TANH:
            for j in range(width):
                row[j] *= f32(1) - y[j] * y[j]
        elif activation == _RELU:
            for j in range(width):
                row[j] = f32(0) if y[j] <= f32(0) else row[j]
        for j in range(width):
            bias_gradient[j] += row[j]


def float_array(column: Any) -> np.ndarray:
    """A tensor or an array in the form that the kernels take, without a copy if it has that form."""
    return np.ascontiguousarray(column if type(column) is np.ndarray else column.numpy(force=True), f32)


class FusedMLP:
    """`gradients` maps each parameter to where its gradient goes; a target network needs none."""

    def __init__(self, network: nn.Sequential, gradients: dict[Tensor, Tensor] | None = None) -> None:
        modules = list(network)
        linears: Sequence[Any] = modules[::2]
        activations = [*(_CODES[type(module)] for module in modules[1::2]), _IDENTITY]
        self._layers = [
            (linear.weight.detach().numpy().T, linear.bias.detach().numpy(), activation)
            for linear, activation in zip(linears, activations, strict=True)
        ]
        self._gradients = [
            (gradients[linear.weight].numpy(), gradients[linear.bias].numpy()) for linear in linears if gradients
        ]
        self._workspaces: dict[int, tuple[list[np.ndarray], list[np.ndarray]]] = {}

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The outputs, in a new array. Safe beside an update on another thread."""
        for transposed, bias, activation in self._layers:
            x = x.dot(transposed)
            _add_bias_and_activate(x, bias, activation)
        return x

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and the array that must hold their gradient when `backward` is called."""
        outputs, gradients = self._workspaces.get(len(x)) or self._allocate(len(x))
        for (transposed, bias, activation), out in zip(self._layers, outputs, strict=True):
            x = x.dot(transposed, out)
            _add_bias_and_activate(out, bias, activation)
        return x, gradients[-1]

    def backward(self, x: np.ndarray) -> None:
        """Write the parameters' gradients, given the input of the latest `forward`."""
        outputs, gradients = self._workspaces[len(x)]
        for depth in range(len(outputs) - 1, -1, -1):
            transposed, _, activation = self._layers[depth]
            weight_gradient, bias_gradient = self._gradients[depth]
            gradient = gradients[depth]
            _through_activation(gradient, outputs[depth], bias_gradient, activation)
            gradient.T.dot(outputs[depth - 1] if depth else x, weight_gradient)
            if depth:
                gradient.dot(transposed.T, gradients[depth - 1])

    def _allocate(self, rows: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        if len(self._workspaces) >= _MAX_WORKSPACES:
            self._workspaces.clear()
        outputs = [np.empty((rows, len(bias)), f32) for _, bias, _ in self._layers]
        self._workspaces[rows] = outputs, [np.empty_like(out) for out in outputs]
        return self._workspaces[rows]
