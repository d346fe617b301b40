"""Layer normalisation and batch normalisation, and their gradients."""

from collections.abc import Iterator, Sequence

from pipeline.fused.ir.expressions import Expr, load, scalar
from pipeline.fused.ir.statements import Loop, assign
from pipeline.fused.ir.views import View
from pipeline.fused.lowering.reductions import Reducer
from pipeline.fused.lowering.rules import require, rule

Outs = Sequence[View | None]


def _affine(value: Expr, weight: View | None, bias: View | None = None) -> Expr:
    value = value * load(weight) if weight else value
    return value + load(bias) if bias else value


def _inverse_std(variance: Expr, eps: float) -> Expr:
    return 1 / (variance + scalar(eps)).sqrt()


def _moments(reducer: Reducer, x: View, mean: View, variance: View) -> Iterator[Loop]:
    yield reducer.loop((mean, load(x).sum()))
    yield assign(mean, load(mean) / scalar(reducer.count))
    yield reducer.loop((variance, ((off := load(x) - load(mean)) * off).sum()))
    yield assign(variance, load(variance) / scalar(reducer.count))


def _through_statistics(reducer: Reducer, out: View, grad: Expr, normal: Expr, scale: Expr) -> Iterator[Loop]:
    """Write the gradient of the input, given that of its normalised form, whose mean and variance are its own."""
    shift, stretch, share = reducer.new(out.dtype), reducer.new(out.dtype), scalar(1 / reducer.count)
    yield reducer.loop((shift, grad.sum() * share), (stretch, (grad * normal).sum() * share))
    yield assign(out, scale * (grad - load(shift) - normal * load(stretch)))


def _affine_gradients(reducer: Reducer, outs: Outs, grad: Expr, normal: Expr) -> Iterator[Loop]:
    wanted = [(out, value.sum()) for out, value in zip(outs, (grad * normal, grad), strict=True) if out]
    if wanted:
        yield reducer.loop(*wanted)


@rule("native_layer_norm")
def _layer_norm(
    outs: Sequence[View], x: View, normalized: Sequence[int], weight: View | None, bias: View | None, eps: float
) -> Iterator[Loop]:
    out, mean, inverse_std = outs
    yield from _moments(Reducer(x.shape, range(-len(normalized), 0)), x, mean, inverse_std)
    yield assign(inverse_std, _inverse_std(load(inverse_std), eps))
    yield assign(out, _affine((load(x) - load(mean)) * load(inverse_std), weight, bias))


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    outs: Outs,
    grad: View,
    x: View,
    normalized: Sequence[int],
    mean: View,
    inverse_std: View,
    weight: View | None,
    *_: object,
) -> Iterator[Loop]:
    require(rows := range(len(x.shape) - len(normalized)))
    normal, within_rows = (load(x) - load(mean)) * load(inverse_std), Reducer(x.shape, range(-len(normalized), 0))
    if outs[0]:
        yield from _through_statistics(within_rows, outs[0], _affine(load(grad), weight), normal, load(inverse_std))
    yield from _affine_gradients(Reducer(x.shape, rows), outs[1:], load(grad), normal)


def _across_rows(x: View) -> Reducer:
    return Reducer(x.shape, [0, *range(2, len(x.shape))])


@rule("native_batch_norm")
def _batch_norm(
    outs: Sequence[View], x: View, weight: View | None, bias: View | None, running_mean: View | None,
    running_variance: View | None, is_training: bool, momentum: float, eps: float,
) -> Iterator[Loop]:  # fmt: skip
    reducer = _across_rows(x)
    if is_training:
        mean, inverse_std, variance = reducer.kept(outs[1]), reducer.kept(outs[2]), reducer.new(x.dtype)
        yield from _moments(reducer, x, mean, variance)
        unbiased = load(variance) * scalar(reducer.count / max(reducer.count - 1, 1))
        for running, value in ((running_mean, load(mean)), (running_variance, unbiased)):
            if running:
                before = load(reducer.kept(running))
                yield assign(reducer.kept(running), value * scalar(momentum) + before * scalar(1 - momentum))
    else:
        assert running_mean
        assert running_variance
        mean, inverse_std, variance = reducer.kept(running_mean), reducer.new(x.dtype), reducer.kept(running_variance)
    yield assign(inverse_std, _inverse_std(load(variance), eps))
    scale, shift = (each and reducer.kept(each) for each in (weight, bias))
    yield assign(outs[0], _affine((load(x) - load(mean)) * load(inverse_std), scale, shift))


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    outs: Outs, grad: View, x: View, weight: View | None, running_mean: View, running_variance: View, mean: View,
    inverse_std: View, is_training: bool, eps: float, wanted: object,
) -> Iterator[Loop]:  # fmt: skip
    reducer = _across_rows(x)
    if not is_training:
        mean, inverse_std = running_mean, View.new(running_mean.shape, x.dtype)
        yield assign(inverse_std, _inverse_std(load(running_variance), eps))
    normal = (load(x) - load(reducer.kept(mean))) * load(reducer.kept(inverse_std))
    scale = _affine(load(reducer.kept(inverse_std)), weight and reducer.kept(weight))
    if outs[0] and is_training:
        yield from _through_statistics(reducer, outs[0], load(grad), normal, scale)
    elif outs[0]:
        yield assign(outs[0], load(grad) * scale)
    yield from _affine_gradients(reducer, outs[1:], load(grad), normal)
