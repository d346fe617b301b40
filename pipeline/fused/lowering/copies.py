"""Ops that fill, copy, convert and join tensors."""

from collections.abc import Iterator, Sequence

from pipeline.fused.ir.statements import Loop, assign
from pipeline.fused.ir.views import View
from pipeline.fused.lowering.rules import Number, operand, rule


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(out: View, *options: object) -> list[Loop]:
    return []


@rule("zeros", "zeros_like", "new_zeros", "zero")
def zeros(out: View, *options: object) -> Iterator[Loop]:
    return copy(out, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(out: View, *options: object) -> Iterator[Loop]:
    return copy(out, 1)


@rule("clone", "_to_copy", "scalar_tensor")
def copy(out: View, source: View | Number, *options: object) -> Iterator[Loop]:
    if out.numel:
        yield assign(out, operand(source, out.dtype))


@rule("copy", "fill", "full", "full_like")
def _copy_second(out: View, first: object, source: View | Number, *options: object) -> Iterator[Loop]:
    return copy(out, source)


@rule("new_full")
def _new_full(out: View, like: View, shape: Sequence[int], value: Number, *options: object) -> Iterator[Loop]:
    return copy(out, value)


@rule("cat")
def _cat(out: View, parts: Sequence[View], dim: int) -> Iterator[Loop]:
    dim, start = dim % len(out.shape), 0
    for part in parts:
        if part.numel:
            yield from copy(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@rule("stack")
def _stack(out: View, parts: Sequence[View], dim: int) -> Iterator[Loop]:
    for index, part in enumerate(parts):
        yield from copy(out.select(dim % len(out.shape), index), part)


@rule("select_backward")
def _select_backward(out: View, grad: View, shape: Sequence[int], dim: int, index: int) -> Iterator[Loop]:
    yield from zeros(out)
    yield from copy(out.select(dim % len(shape), index % shape[dim]), grad)


@rule("slice_backward")
def _slice_backward(out: View, grad: View, shape: Sequence[int], dim: int, *bounds: int) -> Iterator[Loop]:
    dim %= len(shape)
    start, _, step = slice(*bounds).indices(shape[dim])
    part = out.narrow(dim, start, grad.shape[dim])
    if part.shape != out.shape:
        yield from zeros(out)
    yield from copy(part._replace(strides=(*out.strides[:dim], out.strides[dim] * step, *out.strides[dim + 1 :])), grad)


@rule("repeat")
def _repeat(out: View, x: View, repeats: Sequence[int]) -> Iterator[Loop]:
    while len(x.shape) < len(repeats):
        x = x.unsqueeze(0)
    # Each dimension splits into the number of the copy and the place within it.
    shape = tuple(each for pair in zip(repeats, x.shape, strict=True) for each in pair)
    strides = tuple(each for size, stride in zip(x.shape, out.strides, strict=True) for each in (size * stride, stride))
    for dim in range(len(repeats)):
        x = x.unsqueeze(2 * dim)
    return copy(out._replace(shape=shape, strides=strides), x)
