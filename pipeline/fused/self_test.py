"""Compiles steps that use all that the kernels need of a system, and compares them with torch. Run it as a module."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pipeline.fused.function import FusedFunction


def _c_library(x: Tensor) -> Tensor:
    """Use every op that LLVM may turn into a call. It joins a sine and a cosine into one."""
    size = x.abs() + 1
    rounded = x.floor() + x.ceil() + x.trunc()
    return x.sin() + x.cos() + (2 * x).sin() + (3 * x).cos() + x.exp() + size.log() + size**x + x % size + rounded


def _large_stack_frame(x: Tensor) -> Tensor:
    """Keep more vectors alive than fit into a page, beyond which Windows wants the stack probed."""
    terms = [(x * (1 + at / 64)).tanh() for at in range(64)]
    return (sum(terms, x) * sum(terms[::-1], x)).sum(1)


def _gradient(x: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    weights = weights.detach().requires_grad_()
    loss = (x @ weights.T).relu().log_softmax(1).gather(1, index).sum()
    return torch.autograd.grad(loss, weights)[0]


def _compare(step: Callable[..., Tensor], *args: np.ndarray) -> None:
    fused = FusedFunction(step)
    expected = step(*map(torch.from_numpy, args)).numpy()
    for _ in range(2):  # The second call checks its guards natively.
        np.testing.assert_allclose(fused(*args), expected, rtol=1e-3, atol=1e-3, err_msg=step.__name__)
    if fused.reason is not None:
        raise SystemExit(f"{step.__name__} was not compiled: {fused.reason}")


def main() -> None:
    os.environ["RLPIPE_SELF_TEST"] = "0"
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal((rows, 67), np.float32) for rows in (13, 37))
    _compare(_c_library, x)
    _compare(_c_library, x.astype(np.float64))
    _compare(_large_stack_frame, x)
    _compare(_gradient, x, weights, rng.integers(37, size=(13, 1)))
    print("The compiler works on this machine.")


if __name__ == "__main__":
    main()
