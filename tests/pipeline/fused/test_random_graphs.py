"""Random graphs of ops against torch. Their views and in-place ops test the passes and the sharing of memory."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support.fusing import assert_compiles, on_each_cpu

SMOOTH = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y.tanh(),
    "exp": lambda x, y: (-x.square()).exp(),
    "softplus": lambda x, y: F.softplus(x - y),
    "row mean": lambda x, y: x - y.mean(1, keepdim=True),
    "column mean": lambda x, y: x * y.mean(0).sigmoid(),
    "softmax": lambda x, y: x.softmax(0) + y.log_softmax(1).exp(),
    "product": lambda x, y: (x @ y.t() / x.shape[1]).tanh() @ y / len(x),
    "layer": lambda x, y: F.linear(x, y.t() @ y / y.numel(), y[0]).sigmoid(),
    "turned": lambda x, y: x.t().contiguous().t(),
    "strided": lambda x, y: torch.stack([x, y], 2)[..., 1],
    "rolled": lambda x, y: torch.cat([x[1:], y[:1]]),
    "repeated": lambda x, y: y[-1].expand_as(x),
    "picked": lambda x, y: x[torch.arange(len(x)) // 2],
}
IN_PLACE = {
    "relu": lambda x, y: x.relu(),
    "clamp": lambda x, y: x.clamp(-1, 0.5).maximum(y),
    "highest": lambda x, y: x - y.amax(1, keepdim=True),
    "add_": lambda x, y: x.add_(y.clone()) if x.is_contiguous() else x,
    "product add_": lambda x, y: (x * 1).add_(y @ torch.eye(x.shape[1])),
    "row mul_": lambda x, y: (x[0].mul_(y[-1].tanh()), x)[1] if x.is_contiguous() else x,
    "column copy_": lambda x, y: (x[:, -1].copy_(y[:, 0] + 1), x)[1] if x.is_contiguous() else x,
}
SIZES = st.sampled_from([1, 2, 3, 7, 16, 17, 33, 64, 70])


def graphs(ops):
    return st.lists(
        st.tuples(st.sampled_from(sorted(ops)), st.integers(0, 3), st.integers(0, 9)), min_size=2, max_size=9
    )


def run(graph, ops, *inputs):
    values = [each * 1 for each in inputs]
    for name, first, second in graph:
        values.append(ops[name](values[-1 - first % len(values)], values[-1 - second % len(values)]))
    return values


def inputs(rows, columns, seed):
    return np.random.default_rng(seed).standard_normal((2, rows, columns), np.float32)


@on_each_cpu
@settings(max_examples=25)
@given(graph=graphs(SMOOTH), rows=SIZES, columns=SIZES, seed=st.integers(0, 99))
def test_values_and_gradients(cpu, graph, rows, columns, seed):
    def step(*args):
        args = [each.detach().requires_grad_() for each in args]
        result = run(graph, SMOOTH, *args)[-1]
        return result, torch.autograd.grad(result.sin().sum(), args, allow_unused=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLPIPE_CPU", cpu)
        assert_compiles(step, *inputs(rows, columns, seed), tolerance=3e-4)


@on_each_cpu
@settings(max_examples=40)
@given(
    graph=graphs(SMOOTH | IN_PLACE),
    rows=SIZES,
    columns=SIZES,
    seed=st.integers(0, 99),
    unusual=st.sampled_from([0, math.nan, math.inf, -math.inf]),
)
def test_in_place_ops_nan_and_infinity(cpu, graph, rows, columns, seed, unusual):
    x, y = inputs(rows, columns, seed)
    x.flat[seed % x.size] = unusual
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLPIPE_CPU", cpu)
        assert_compiles(lambda *args: run(graph, SMOOTH | IN_PLACE, *args)[::-3], x, y, tolerance=3e-4)
