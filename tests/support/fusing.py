"""Compares a compiled function with the same function in torch."""

import numpy as np
import pytest
import torch

from pipeline.fused.arguments import as_array, as_tensor, map_leaves
from pipeline.fused.codegen.cpu import target_cpu
from pipeline.fused.function import FusedFunction

on_each_cpu = pytest.mark.parametrize(
    "cpu",
    [
        "",
        pytest.param(
            "avx2", marks=[pytest.mark.long, pytest.mark.skipif(not target_cpu().has("avx2"), reason="no AVX2")]
        ),
        pytest.param("generic", marks=pytest.mark.long),
    ],
)


def eagerly(function, *args):
    return map_leaves(as_array, function(*map_leaves(as_tensor, args)))


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_compiles(function, *args, tolerance=2e-5, left_to_torch=()):
    fused = FusedFunction(function)
    for _ in range(2):  # The second call finds the buffers used.
        close(fused(*args), eagerly(function, *args), tolerance)
    assert fused.calls == {None: 2}
    assert left_to_torch is None or fused.program.executable.torch_calls == sorted(left_to_torch)
    return fused


def with_gradients(function):
    """Wrap a function, so that it also returns the gradients of a weighted sum of its result."""

    def step(*args):
        args = [each.detach().requires_grad_(each.is_floating_point()) for each in args]
        result = function(*args)
        if not result.requires_grad:
            return result
        weights = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        inputs = [each for each in args if each.requires_grad]
        return result, torch.autograd.grad(result, inputs, weights, allow_unused=True)

    return step


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
