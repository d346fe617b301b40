"""Matrix products, as they are written. `pipeline.fused.ir.product_plans` decides how each is computed."""

from collections.abc import Iterator

import torch

from pipeline.fused.ir.expressions import Expr, load
from pipeline.fused.ir.statements import SUM_OF_PRODUCTS, Loop, Product, Statement, Store
from pipeline.fused.ir.views import View
from pipeline.fused.lowering.rules import Number, operand, require, rule

_WORTH_THREADS = 1 << 27  # Multiplications, times the threads that torch would split them over.
_MOST_MATRICES = 32


def _product(out: View, left: View, right: View, epilogue: Expr = SUM_OF_PRODUCTS) -> Product:
    require(out.dtype == torch.float32 and out.is_dense_along(1))
    require((threads := torch.get_num_threads()) == 1 or out.numel * left.shape[1] * threads < _WORTH_THREADS)
    return Product(out, left, right, epilogue)


def _affine(bias: View, beta: Number, alpha: Number) -> Expr:
    require(beta == 1 and alpha == 1 and bias.strides_for((1, 1))[-1] < 2)
    return SUM_OF_PRODUCTS + operand(bias, torch.float32)


@rule("mm")
def _mm(out: View, left: View, right: View) -> Iterator[Statement]:
    yield _product(out, left, right)


@rule("addmm")
def _addmm(out: View, bias: View, left: View, right: View, beta: Number, alpha: Number) -> Iterator[Statement]:
    require(out.buffer is not bias.buffer)  # The kernel may write an element twice.
    yield _product(out, left, right, _affine(bias, beta, alpha))


@rule("bmm")
def _bmm(out: View, left: View, right: View) -> Iterator[Statement]:
    require(out.shape[0] <= _MOST_MATRICES)
    for at in range(out.shape[0]):
        yield _product(out.select(0, at), left.select(0, at), right.select(0, at))


@rule("baddbmm")
def _baddbmm(out: View, bias: View, left: View, right: View, beta: Number, alpha: Number) -> Iterator[Statement]:
    require(out.shape[0] <= _MOST_MATRICES)
    bias = bias._replace(shape=out.shape, strides=bias.strides_for(out.shape))
    for at in range(out.shape[0]):
        yield from _addmm(out.select(0, at), bias.select(0, at), left.select(0, at), right.select(0, at), beta, alpha)


@rule("mv", "dot")
def _dots(out: View, left: View, right: View) -> Iterator[Statement]:
    yield Loop(left.shape, [Store(out.unsqueeze(len(out.shape)), (load(left) * load(right)).sum())], (len(out.shape),))
