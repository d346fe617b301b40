"""Chooses how to compute each matrix product, and lays its operands out as that kernel needs them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from pipeline.fused.ir.expressions import Expr, load, substituted, where
from pipeline.fused.ir.statements import (
    SUM_OF_PRODUCTS,
    Loop,
    Partition,
    Product,
    Statement,
    Store,
    Transposition,
    assign,
)
from pipeline.fused.ir.views import Buffer, View

_THIN = 3  # With so few rows or columns, dot products beat blocks.
_LEAST_SKIPPING = 128  # In smaller products, looking for zeros costs what skipping them gains.
_LEAST_BFLOAT16 = 32
_COSTLY_TO_TURN = 1 << 15
_INFINITY_BITS = 0x7F800000


def planned(statements: Sequence[Statement], lanes: int, *, in_bfloat16: bool) -> list[Statement]:
    """Replace each product by statements that have kernels. A vector holds `lanes` floats."""
    result: list[Statement] = []
    masked = set[Buffer]()
    for each in statements:
        if isinstance(each, Product):
            result += _plan(each, lanes, in_bfloat16, each.left.buffer in masked)
        else:
            result.append(each)
        if isinstance(each, Loop) and _is_masking(each.stores[0].value):
            masked.add(each.writes[0].buffer)
    return result


def _is_masking(value: Expr) -> bool:
    """Tell whether it zeroes some elements, as ReLU and its gradient do. Whole rows or columns then often are zero."""
    return value.op == "where" and value.args[1].op == "literal" and value.args[1].value == 0


def _plan(product: Product, lanes: int, in_bfloat16: bool, may_skip: bool) -> Iterator[Statement]:
    out, left, right = product.out, product.left, product.right
    (rows, depth), columns = left.shape, out.shape[1]
    if min(rows, columns) <= _THIN < depth and left.is_dense_along(1) and right.is_dense_along(0):
        total = (load(left.unsqueeze(1)) * load(right.transposed())).sum()

        def in_loop(node: Expr) -> Expr | None:
            return (
                total
                if node.op == "product"
                else load(node.view.unsqueeze(len(node.view.shape)))
                if node.view
                else None
            )

        yield Loop((rows, columns, depth), [Store(out.unsqueeze(2), substituted([product.epilogue], in_loop)[0])], (2,))
        return
    leaves_lanes_idle = left.strides[0] == 1 and 3 * columns * -(-rows // lanes) < 2 * rows * -(-columns // lanes)
    if leaves_lanes_idle or (rows <= lanes and right.numel >= _COSTLY_TO_TURN and not right.is_dense_along(1)):
        turned = View.new((columns, rows), out.dtype)
        yield from _in_blocks(Product(turned, right.transposed(), left.transposed()), lanes)
        yield _copy(out, turned.transposed())
        yield from _epilogue(product)
        return
    narrowest = min(rows, depth, columns)
    if in_bfloat16 and narrowest >= _LEAST_BFLOAT16 and depth % 2 == 0:
        (left, of_left), (right, of_right) = _in_pairs(left, 1), _in_pairs(right, 0)
        yield from (of_left, of_right)
        product = replace(product, left=left, right=right)
    elif may_skip and narrowest >= _LEAST_SKIPPING:
        live = View.new([rows + 1], torch.int64), View.new([depth + 1], torch.int64)
        yield from _partitions(left, right, live)
        product = replace(product, live=live)
    yield from _in_blocks(product, lanes)


def _in_blocks(product: Product, lanes: int) -> Iterator[Statement]:
    right, (rows, columns) = product.right, product.out.shape
    is_aligned = right.offset % lanes == 0 and right.strides[0] % lanes == 0
    if not right.is_dense_along(1) or (rows >= 2 * lanes and columns >= lanes and not is_aligned):
        packed = View.new((right.shape[0], columns + -columns % lanes), right.dtype).narrow(1, 0, columns)
        yield _copy(packed, right)
        right = packed
    yield replace(product, right=right)


def _epilogue(product: Product) -> Iterator[Loop]:
    if product.epilogue is not SUM_OF_PRODUCTS:
        out = product.out
        yield assign(out, *substituted([product.epilogue], lambda node: load(out) if node.op == "product" else None))


def _copy(out: View, source: View) -> Statement:
    is_turned = source.strides[0] == 1 and source.strides[1] != 1 and 1 not in source.shape
    return Transposition(out, source) if is_turned else assign(out, load(source))


def _partitions(left: View, right: View, live: Sequence[View]) -> Iterator[Statement]:
    """List the rows and the columns of `left` that are not all zero; or all if `right` has an infinity or NaN."""

    def largest(view: View) -> Expr:
        return (load(view).bits_as(torch.int32) & 0x7FFFFFFF).apply("max")

    is_unsafe = View.new((1, 1), torch.bool)
    yield Loop(right.shape, [Store(is_unsafe, largest(right) >= _INFINITY_BITS)], (0, 1))
    for dim, partition in enumerate(live):
        flags = View.new([left.shape[dim]], torch.bool)
        yield Loop(left.shape, [Store(flags.unsqueeze(1 - dim), largest(left).ne(0) | load(is_unsafe))], (1 - dim,))
        yield Partition(partition, flags)


def _in_pairs(view: View, dim: int) -> tuple[View, Loop]:
    """Round a matrix to bfloat16, with each two neighbours along `dim` in one int32. Its dense dimension stays."""
    is_turned = not view.is_dense_along(1)
    source, dim = (view.transposed(), 1 - dim) if is_turned else (view, dim)
    pairs = View.new([size // 2 if at == dim else size for at, size in enumerate(source.shape)], torch.int32)
    if dim == 1:
        halves = View.new(source.shape, torch.int16)._replace(buffer=pairs.buffer)
        loop = assign(halves, _rounded_bits(source).apply("shr", 16))
    else:
        even = source._replace(shape=pairs.shape, strides=(2 * source.strides[0], source.strides[1]))
        odd = even._replace(offset=even.offset + source.strides[0])
        loop = assign(pairs, (_rounded_bits(even).apply("shr", 16) & 0xFFFF) | (_rounded_bits(odd) & -0x10000))
    return pairs.transposed() if is_turned else pairs, loop


def _rounded_bits(view: View) -> Expr:
    """Round so that the upper 16 bits are the nearest bfloat16, with ties to even."""
    value = load(view)
    bits = value.bits_as(torch.int32)
    return where(value.is_nan(), 0x7FC00000, bits + 0x7FFF + (bits.apply("shr", 16) & 1))
