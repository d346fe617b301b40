"""Sums, extremes, statistics, softmax and the losses that reduce."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from pipeline.fused.ir.expressions import Expr, load, positions, scalar, where
from pipeline.fused.ir.statements import Loop, Store, assign
from pipeline.fused.ir.views import Shape, View
from pipeline.fused.lowering.rules import RULES, Number, operand, require, rule

Dims = int | Sequence[int] | None
_NONE, _MEAN = 0, 1  # Of ATen's `reduction` argument.
_LONGEST_SUM = 1 << 22  # Torch sums pairwise, which keeps longer ones exact.


class Reducer:
    """Makes loops that reduce a tensor of this shape along some dimensions. None or none of them means all."""

    def __init__(self, shape: Shape, dims: Dims) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
        self.shape, self.dims = shape, tuple(sorted(dim % len(shape) for dim in listed if shape))
        self.count = math.prod(shape[dim] for dim in self.dims)
        require(0 not in shape and self.count <= _LONGEST_SUM)

    def new(self, dtype: torch.dtype) -> View:
        return View.new([1 if dim in self.dims else size for dim, size in enumerate(self.shape)], dtype)

    def kept(self, out: View) -> View:
        """Give a result the reduced dimensions back, with size 1."""
        for dim in self.dims if len(out.shape) < len(self.shape) else ():
            out = out.unsqueeze(dim)
        return out

    def loop(self, *results: tuple[View, Expr]) -> Loop:
        return Loop(self.shape, [Store(self.kept(out), value.to(out.dtype)) for out, value in results], self.dims)

    def mean(self, value: Expr) -> Expr:
        return value.sum() / scalar(self.count)


def _extreme(op: str, value: Expr) -> Expr:
    return (value.to(torch.uint8) if value.dtype == torch.bool else value).apply(op)


@rule("sum.default")
def _sum_all(out: View, x: View, dtype: object) -> Iterator[Loop]:
    return _sum(out, x, None)


@rule("sum.dim_IntList")
def _sum(out: View, x: View, dims: Dims, *options: object) -> Iterator[Loop]:
    yield Reducer(x.shape, dims).loop((out, operand(x, out.dtype).sum()))


@rule("mean.default")
def _mean_all(out: View, x: View, dtype: object) -> Iterator[Loop]:
    return _mean(out, x, None)


@rule("mean.dim")
def _mean(out: View, x: View, dims: Dims, *options: object) -> Iterator[Loop]:
    reducer = Reducer(x.shape, dims)
    yield reducer.loop((out, reducer.mean(operand(x, out.dtype))))


def _extreme_value(op: str, out: View, x: View, dims: Dims = None, keepdim: bool = False) -> Iterator[Loop]:
    yield Reducer(x.shape, dims).loop((out, _extreme(op, load(x))))


def _truth(op: str, out: View, x: View, dim: int | None = None, keepdim: bool = False) -> Iterator[Loop]:
    yield Reducer(x.shape, dim).loop((out, _extreme(op, operand(x, torch.bool))))


def _extreme_and_index(op: str, outs: Sequence[View], x: View, dim: int, keepdim: bool) -> Iterator[Loop]:
    require(x.shape)
    reducer, value, (best, index) = Reducer(x.shape, dim), load(x), outs
    yield reducer.loop((best, _extreme(op, value)))
    position = positions(x.shape[dim], len(x.shape) - 1 - reducer.dims[0]).to(torch.int32)
    is_best = value.eq(load(reducer.kept(best))) | value.is_nan()
    yield reducer.loop((index, where(is_best, position, _LONGEST_SUM).apply("min")))


def _extreme_index(op: str, out: View, x: View, dim: int | None, keepdim: bool) -> Iterator[Loop]:
    require(dim is not None or len(x.shape) == 1)
    return _extreme_and_index(op, [Reducer(x.shape, dim).new(x.dtype), out], x, dim or 0, keepdim)


for _op, _logical in (("max", "any"), ("min", "all")):
    RULES[f"a{_op}"] = RULES[f"{_op}.default"] = partial(_extreme_value, _op)
    RULES[f"{_op}.dim"], RULES[f"arg{_op}"] = partial(_extreme_and_index, _op), partial(_extreme_index, _op)
    RULES[f"{_logical}.default"] = RULES[f"{_logical}.dim"] = RULES[f"_is_{_logical}_true"] = partial(_truth, _op)


def _spread(
    finish: Callable[[Expr], Expr], out: View, x: View, dims: Dims, correction: float | None, keepdim: bool
) -> Iterator[Loop]:
    require(not isinstance(correction, Expr))
    reducer, value = Reducer(x.shape, dims), operand(x, torch.float64)  # As torch does.
    yield reducer.loop((mean := reducer.new(torch.float64), reducer.mean(value)))
    freedom = reducer.count - (1 if correction is None else correction)
    yield reducer.loop((out, finish(((off := value - load(mean)) * off).sum() / operand(max(freedom, 0), value.dtype))))


RULES["var.correction"], RULES["std.correction"] = partial(_spread, lambda x: x), partial(_spread, Expr.sqrt)


@rule("linalg_vector_norm")
def _norm(out: View, x: View, order: Number, dims: Dims, *options: object) -> Iterator[Loop]:
    require(order in (1, 2, math.inf))
    value = operand(x, out.dtype)
    norm = (value * value).sum().sqrt() if order == 2 else abs(value).apply("sum" if order == 1 else "max")
    yield Reducer(x.shape, dims).loop((out, norm))


def _shifted_exponentials(value: Expr, top: View, exponentials: View) -> Iterator[Loop]:
    """Store e^(x - top) apart from its sum, so that short rows share their vectors."""
    yield assign(exponentials, value - load(top))
    yield assign(exponentials, load(exponentials).exp())


@rule("logsumexp")
def _logsumexp(out: View, x: View, dims: Dims, keepdim: bool) -> Iterator[Loop]:
    reducer, value, exponentials = Reducer(x.shape, dims), operand(x, out.dtype), View.new(x.shape, out.dtype)
    highest = value.apply("max")
    yield reducer.loop((top := reducer.new(out.dtype), where(abs(highest).eq(math.inf), 0, highest)))
    yield from _shifted_exponentials(value, top, exponentials)
    yield reducer.loop((out, load(exponentials).sum()))
    yield assign(reducer.kept(out), load(reducer.kept(out)).log() + load(top))


@rule("_softmax")
def _softmax(out: View, x: View, dim: int, half_to_float: bool) -> Iterator[Loop]:
    reducer = Reducer(x.shape, dim)
    yield reducer.loop((top := reducer.new(out.dtype), load(x).apply("max")))
    yield from _shifted_exponentials(load(x), top, out)
    yield reducer.loop((total := reducer.new(out.dtype), load(out).sum()))
    yield assign(out, load(out) / load(total))


@rule("_log_softmax")
def _log_softmax(out: View, x: View, dim: int, half_to_float: bool) -> Iterator[Loop]:
    reducer = Reducer(x.shape, dim)
    yield reducer.loop((top := reducer.new(out.dtype), load(x).apply("max")))
    yield from _shifted_exponentials(load(x), top, out)
    yield reducer.loop((total := reducer.new(out.dtype), load(out).sum()))
    yield assign(total, load(total).log())
    yield assign(out, load(x) - load(top) - load(total))


@rule("_softmax_backward_data")
def _softmax_backward(out: View, grad: View, y: View, dim: int, dtype: object) -> Iterator[Loop]:
    reducer = Reducer(y.shape, dim)
    yield reducer.loop((total := reducer.new(out.dtype), (load(grad) * load(y)).sum()))
    yield assign(out, load(y) * (load(grad) - load(total)))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: View, grad: View, y: View, dim: int, dtype: object) -> Iterator[Loop]:
    reducer = Reducer(y.shape, dim)
    yield reducer.loop((total := reducer.new(out.dtype), load(grad).sum()))
    yield assign(out, load(y).exp())
    yield assign(out, load(grad) - load(out) * load(total))


def _loss(
    formula: Callable[..., Expr], out: View, x: View, target: View, reduction: int, *knee: float
) -> Iterator[Loop]:
    require(x.shape == target.shape)
    reducer = Reducer(x.shape, None)
    losses = formula(*_error_and(out, x, target, knee))
    if reduction == _NONE:
        yield assign(out, losses)
    else:
        yield reducer.loop((out, reducer.mean(losses) if reduction == _MEAN else losses.sum()))


def _loss_backward(
    slope: Callable[..., Expr], out: View, grad: View, x: View, target: View, reduction: int, *knee: float
) -> Iterator[Loop]:
    require(x.shape == target.shape and x.numel)
    share = scalar(1 / x.numel if reduction == _MEAN else 1.0)
    yield assign(out, slope(*_error_and(out, x, target, knee)) * share * load(grad))


def _error_and(out: View, x: View, target: View, numbers: Sequence[float]) -> list[Expr]:
    return [operand(x, out.dtype) - load(target), *(operand(each, out.dtype) for each in numbers)]


_LOSSES: dict[str, tuple[Callable[..., Expr], Callable[..., Expr]]] = {
    "mse_loss": (lambda error: error * error, lambda error: 2 * error),
    "huber_loss": (
        lambda error, delta: where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta)),
        lambda error, delta: where(error < -delta, -delta, where(error > delta, delta, error)),
    ),
    "smooth_l1_loss": (
        lambda error, beta: where(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta),
        lambda error, beta: where(error <= -beta, -1, where(error >= beta, 1, error / beta)),
    ),
}
for _name, (_formula, _slope) in _LOSSES.items():
    RULES[_name], RULES[f"{_name}_backward"] = partial(_loss, _formula), partial(_loss_backward, _slope)
