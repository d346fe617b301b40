"""Gradient clipping and Adam in one pass over a `FlatAdam`'s buffers."""

import math

import numpy as np

from pipeline.models.optimizers import BETAS, FlatAdam, check_finite
from pipeline.system.jit import kernel

f32 = np.float32


@kernel("f4(f4[::1])")
def _squared_norm(gradient: np.ndarray) -> np.float32:
    total = f32(0)
    for i in range(len(gradient)):
        total += gradient[i] * gradient[i]
    return total


@kernel("void(f4[::1], f4[::1], f4[::1], f4[::1], f8, f8, f8, f8, f8, f8)")
def _adam(
    weights: np.ndarray, gradient: np.ndarray, mean: np.ndarray, variance: np.ndarray,
    scale: float, step_size: float, correction: float, eps: float, beta1: float, beta2: float,
) -> None:  # fmt: skip
    for i in range(len(weights)):
        g = gradient[i] * f32(scale)
        m = mean[i] + f32(1 - beta1) * (g - mean[i])
        v = f32(beta2) * variance[i] + f32(1 - beta2) * g * g
        mean[i], variance[i] = m, v
        weights[i] -= f32(step_size) * m / (np.sqrt(v) * f32(1 / correction) + f32(eps))


class FusedAdam:
    def __init__(self, optimizer: FlatAdam) -> None:
        self._optimizer = optimizer
        self._addresses: tuple[int, ...] = ()

    def clip_and_step(self, max_norm: float | None) -> float:
        """Step along the gradient that lies in the optimizer's buffer, and return its norm before clipping."""
        optimizer = self._optimizer
        # Sharing a state dict with another process moves the moments.
        if (addresses := (optimizer.mean.data_ptr(), optimizer.variance.data_ptr())) != self._addresses:
            buffers = optimizer.weights, optimizer.gradient, optimizer.mean, optimizer.variance
            self._addresses, self._buffers = addresses, [buffer.numpy() for buffer in buffers]
        optimizer.show_gradient()
        weights, gradient, mean, variance = self._buffers
        norm = check_finite("gradient", math.sqrt(_squared_norm(gradient)))
        scale = 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))
        step_size, correction = optimizer.begin_step()
        _adam(weights, gradient, mean, variance, scale, step_size, correction, optimizer.eps, *BETAS)
        return norm
