"""The compiled forward and backward passes of an MLP against torch's."""

import numpy as np
import pytest
import torch
from easydict import EasyDict
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.fused.layers import FusedMLP
from pipeline.models.networks import mlp
from pipeline.models.optimizers import FlatAdam
from pipeline.system.jit import cpu_has
from tests.support.helpers import python

close = torch.testing.assert_close


@given(
    widths=st.lists(st.integers(1, 70), min_size=2, max_size=5),
    rows=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
    bias=st.just(0),
)
@example(widths=[3, 48, 32, 37, 2], rows=[70], activation="relu", bias=0)
@example(widths=[3, 16, 9, 2], rows=[64], activation="relu", bias=0)
@example(widths=[3, 32, 9, 2], rows=[64], activation="relu", bias=-9)
def test_outputs_and_gradients_for_any_shape(widths, rows, activation, bias):
    torch.manual_seed(0)
    network = mlp(widths[0], widths[-1], EasyDict(hidden_sizes=widths[1:-1], activation=activation))
    for layer in network[2:-1:2]:  # ReLUs that are always off are passed over.
        layer.bias.data += bias - 9 * (torch.rand(len(layer.bias)) < 0.3) * (activation == "relu")
    optimizer = FlatAdam(network.parameters(), 0.1)
    fused = FusedMLP(network, optimizer.weights, optimizer.gradient)
    for count in rows:
        x, upstream = 2 * torch.randn(count, widths[0]), torch.randn(count, widths[-1])
        expected = network(tracked := x.clone().requires_grad_())
        predicted = fused.predict(x.numpy())
        close(torch.from_numpy(predicted), expected)
        close(torch.from_numpy(fused.forward(x.numpy())), expected)
        fused.out_gradient[:] = upstream.numpy()
        fused.backward()
        *reference, by_inputs = torch.autograd.grad(expected, [*optimizer.parameters, tracked], upstream)
        fused.forward(x.numpy())
        close(torch.from_numpy(fused.input_gradient(last := (widths[0] + 1) // 2)), by_inputs[:, -last:])
        close(optimizer.gradient, torch.cat([each.reshape(-1) for each in reference]), atol=2e-5, rtol=1e-4)


def test_tanh_is_accurate_everywhere_and_passes_nan():
    network = mlp(1, 1, EasyDict(hidden_sizes=[1], activation="tanh"))
    optimizer = FlatAdam(network.parameters(), 0.1)
    optimizer.weights.copy_(torch.tensor([1, 0, 1, 0]))
    x = np.concatenate([np.linspace(-12, 12, 200_001), [1e-20, 1e30, -np.inf, np.nan]]).astype(np.float32)[:, None]
    np.testing.assert_allclose(FusedMLP(network, optimizer.weights).predict(x), np.tanh(x.astype(float)), rtol=4e-7)


@pytest.mark.long
@pytest.mark.skipif(not cpu_has("avx512f"), reason="the other tests already run the narrow kernels")
def test_the_kernels_for_narrower_vectors(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma")
    script = "import sys, pytest; code = pytest.main(sys.argv[1:]); from pipeline.fused.kernels import LANES\n"
    test = f"{__file__}::{test_outputs_and_gradients_for_any_shape.__name__}"
    result = python("-c", script + "print(LANES); sys.exit(code)", "-q", "-p", "no:cacheprovider", test)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["8"]), result.stdout + result.stderr
