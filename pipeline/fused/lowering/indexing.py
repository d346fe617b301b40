"""Gathers and scatters. Every index is checked before it is used."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np
import torch

from pipeline.fused.ir.expressions import Expr, checked, gather, load, scalar, where
from pipeline.fused.ir.statements import Loop, Store, assign
from pipeline.fused.ir.views import View
from pipeline.fused.lowering.copies import copy, zeros
from pipeline.fused.lowering.rules import RULES, Number, operand, require, rule


def _offset(x: View, dim: int, index: View, *, wraps: bool = False) -> Expr:
    require(index.dtype in (torch.int64, torch.int32) and x.numel)
    at, size = operand(index, torch.int64), scalar(x.shape[dim])
    at = where(at < 0, at + size, at) if wraps else at
    return checked(at, (at >= 0) & (at < size)) * scalar(x.strides[dim])


def _along(x: View, dim: int, index: View) -> tuple[View, Expr]:
    """Return a view and an offset that address `x` as `torch.gather` does."""
    require(x.shape and len(x.shape) == len(index.shape))
    dim %= len(x.shape)
    return x._replace(shape=index.shape, strides=(*x.strides[:dim], 0, *x.strides[dim + 1 :])), _offset(x, dim, index)


def _indexed(x: View, indices: Sequence[View | None], *, wraps: bool = True) -> tuple[View, Expr]:
    """Return a view and an offset that address `x[indices]`."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    picked, others = (
        np.broadcast_shapes(*(each.shape for each in given.values())),
        x.permute([dim for dim in range(len(x.shape)) if dim not in given]),
    )
    at = min(given) if max(given) - min(given) < len(given) else 0  # Indices that are apart put their shape first.
    shape, strides = (*others.shape[:at], *picked, *others.shape[at:]), others.strides
    offsets = []
    for dim, index in given.items():
        for _ in others.shape[at:]:
            index = index.unsqueeze(len(index.shape))
        offsets.append(_offset(x, dim, index, wraps=wraps))
    view = x._replace(shape=shape, strides=(*strides[:at], *[0] * len(picked), *strides[at:]))
    return view, reduce(Expr.__add__, offsets)


def _selected(x: View, dim: int, index: View) -> tuple[View, Expr]:
    require(x.shape and index.shape)
    return _indexed(x, [*[None] * (dim % len(x.shape)), index], wraps=False)


def _scattered(out: View, x: View, place: tuple[View, Expr], value: Expr, accumulates: bool) -> Iterator[Loop]:
    if out != x:
        yield from copy(out, x)
    yield Loop(place[0].shape, [Store(place[0], value, place[1], accumulates)])


@rule("gather")
def _gather(out: View, x: View, dim: int, index: View, sparse_grad: bool) -> Iterator[Loop]:
    yield assign(out, gather(*_along(x, dim, index)))


@rule("index.Tensor")
def _index(out: View, x: View, indices: Sequence[View | None]) -> Iterator[Loop]:
    yield assign(out, gather(*_indexed(x, indices)))


@rule("index_select")
def _index_select(out: View, x: View, dim: int, index: View) -> Iterator[Loop]:
    yield assign(out, gather(*_selected(x, dim, index)))


@rule("embedding")
def _embedding(out: View, weight: View, index: View, *options: object) -> Iterator[Loop]:
    return _index_select(out, weight, 0, index)


@rule("embedding_dense_backward")
def _embedding_backward(out: View, grad: View, index: View, rows: int, padding: int, is_scaled: bool) -> Iterator[Loop]:
    require(not is_scaled)
    yield from zeros(out)
    yield from _scattered(out, out, _selected(out, 0, index), load(grad), accumulates=True)
    if padding >= 0:
        yield from zeros(out.select(0, padding))


def _scatter(accumulates: bool, out: View, x: View, dim: int, index: View, source: View | Number) -> Iterator[Loop]:
    source = source._replace(shape=index.shape) if isinstance(source, View) and source.shape else source
    return _scattered(out, x, _along(out, dim, index), operand(source, out.dtype), accumulates)


RULES["scatter.src"] = RULES["scatter.value"] = partial(_scatter, False)
RULES["scatter_add"] = partial(_scatter, True)


@rule("index_put", "_index_put_impl")
def _index_put(
    out: View, x: View, indices: Sequence[View | None], values: View, accumulates: bool, *options: object
) -> Iterator[Loop]:
    place = _indexed(out, indices)
    require(len(values.shape) <= len(place[0].shape))
    return _scattered(out, x, place, operand(values, out.dtype), accumulates)


@rule("index_add")
def _index_add(out: View, x: View, dim: int, index: View, source: View, alpha: Number) -> Iterator[Loop]:
    return _scattered(out, x, _selected(out, dim, index), load(source) * operand(alpha, out.dtype), accumulates=True)
