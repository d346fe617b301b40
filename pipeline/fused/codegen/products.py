"""The kernels of a matrix product: a block of sums that stays in registers, and what prepares its operands."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from llvmlite import ir

from pipeline.fused.codegen.builder import BYTE, INDEX, INT32, POINTER, KernelBuilder, Variable, mangled, memory_type
from pipeline.fused.codegen.cpu import Cpu
from pipeline.fused.codegen.native import Launch
from pipeline.fused.codegen.values import Values, describe
from pipeline.fused.ir.expressions import Expr
from pipeline.fused.ir.statements import SUM_OF_PRODUCTS, Partition, Product, Transposition

_FLOAT = ir.FloatType()


def product_launches(product: Product, cpu: Cpu) -> Iterator[Launch]:
    """Cover the columns with the widest blocks that fit the registers, and the rest with a narrower one."""
    columns, widest = product.out.shape[1], cpu.registers // 8 * cpu.lanes
    whole = columns - columns % widest
    for start, count in ((0, whole), (whole, columns - whole)):
        if count:
            blocks = _Blocks(product, cpu, start, count, min(count, widest))
            yield Launch(blocks.key, blocks.emit, blocks.arguments)


class _Blocks:
    """Computes `count` columns from `start` on, in blocks of some rows by `width` columns."""

    def __init__(self, product: Product, cpu: Cpu, start: int, count: int, width: int) -> None:
        (rows, depth), left, right = product.left.shape, product.left, product.right
        self._product, self._lanes = product, cpu.lanes
        self._vectors, self._is_ragged = -(-width // cpu.lanes), bool(width % cpu.lanes)
        tallest = 8 if self._vectors == 1 else 6
        self._height = min(rows, 4 if self._vectors > 2 and rows % 4 == 0 and rows % 6 and rows < 128 else tallest)
        self._views = list(dict.fromkeys([product.out, *(node.view for node in product.nodes if node.view)]))
        self._operands = {node: self._views.index(node.view) for node in product.nodes if node.view}
        strides = [view.strides_for(product.out.shape) for view in self._views]
        self._is_dense = [at == 0 or each[1] == 1 for at, each in enumerate(strides)]
        layout = self._height, self._vectors, self._is_ragged, self._is_dense, left.dtype, bool(product.live)
        self.key = f"product {layout} {describe(product.nodes, self._operands)[0]}"
        self.arguments = [rows, count, depth, left.address, 4 * left.strides[0], 4 * left.strides[1]]
        self.arguments += [right.address + 4 * start, 4 * right.strides[0]]
        for view, (down, across) in zip(self._views, strides, strict=True):
            self.arguments += [view.address + start * across * view.dtype.itemsize, down * view.dtype.itemsize]
        self.arguments += [each.address for each in product.live or ()]

    def emit(self, kernel: KernelBuilder) -> None:
        self._kernel, build, take = kernel, kernel.build, kernel.argument
        rows, columns, depth = take(), take(), take()
        left, left_down, left_across, right, right_down = take(POINTER), take(), take(), take(POINTER), take()
        operands = [(take(POINTER), take()) for _ in self._views]
        live_rows, live_depths = (take(POINTER), take(POINTER)) if self._product.live else (None, None)
        ragged = kernel.first_lanes(build.urem(columns, INDEX(self._lanes)), self._lanes) if self._is_ragged else None
        masks = [*[None] * (self._vectors - 1), ragged]
        zeros = ir.VectorType(_FLOAT, self._lanes)(None)
        with (
            kernel.counting(columns, self._vectors * self._lanes) as column,
            kernel.counting(rows, self._height) as top,
        ):
            # Past the end, the last row comes again, which is cheaper than a kernel for the remainder.
            last, steps = build.sub(rows, INDEX(1)), depth
            numbers = [
                self._listed(live_rows, kernel.smaller(build.add(top, INDEX(at)), last)) for at in range(self._height)
            ]
            if live_rows and live_depths:
                is_live = build.icmp_signed("<", top, kernel.read(live_rows, INDEX(0), INDEX))
                steps = build.select(is_live, kernel.read(live_depths, INDEX(0), INDEX), INDEX(0))
            starts = [kernel.advanced(left, number, left_down) for number in numbers]
            panel, sums = (
                kernel.element(right, column, _FLOAT),
                [[kernel.variable(zeros) for _ in masks] for _ in numbers],
            )
            with kernel.counting(steps) as step:
                step = self._listed(live_depths, step)
                factors = [kernel.advanced(each, step, left_across) for each in starts]
                self._add_outer_product(sums, factors, kernel.advanced(panel, step, right_down), masks)
            for number, row in zip(numbers, sums, strict=True):
                pointers = [kernel.advanced(pointer, number, down) for pointer, down in operands]
                for at, (total, mask) in enumerate(zip(row, masks, strict=True)):
                    self._finish(total.get(), pointers, build.add(column, INDEX(at * self._lanes)), mask)

    def _listed(self, partition: ir.Value | None, at: ir.Value) -> ir.Value:
        kernel = self._kernel
        return at if partition is None else kernel.read(partition, kernel.build.add(at, INDEX(1)), INDEX)

    def _add_outer_product(
        self,
        sums: Sequence[Sequence[Variable]],
        factors: Sequence[ir.Value],
        row: ir.Value,
        masks: Sequence[ir.Value | None],
    ) -> None:
        kernel, kind = self._kernel, ir.VectorType(memory_type(self._product.left.dtype), self._lanes)
        vectors = [kernel.load(kernel.element(row, INDEX(at), kind), kind, mask) for at, mask in enumerate(masks)]
        for pointer, totals in zip(factors, sums, strict=True):
            factor = kernel.splat(kernel.build.load(pointer, typ=kind.element), self._lanes)
            for vector, total in zip(vectors, totals, strict=True):
                before = total.get()
                if self._product.left.dtype == torch.float32:
                    total.set(kernel.call(f"llvm.fmuladd.{mangled(kind)}", kind, [factor, vector, before]))
                else:
                    total.set(kernel.call("llvm.x86.avx512bf16.dpbf16ps.512", before.type, [before, factor, vector]))

    def _finish(self, total: ir.Value, pointers: Sequence[ir.Value], column: ir.Value, mask: ir.Value | None) -> None:
        kernel = self._kernel

        def read(values: Values, node: Expr) -> ir.Value:
            at, kind = self._operands[node], memory_type(node.dtype)
            if self._is_dense[at]:
                return kernel.load(kernel.element(pointers[at], column, kind), ir.VectorType(kind, self._lanes), mask)
            return kernel.splat(kernel.build.load(pointers[at], typ=kind), self._lanes)

        value = Values(kernel, self._lanes, mask, read, {SUM_OF_PRODUCTS: total}).for_memory(self._product.epilogue)
        kernel.store(value, kernel.element(pointers[0], column, value.type.element), mask)


def transposition_launch(copy: Transposition, cpu: Cpu) -> Launch:
    out, source = copy.out, copy.source
    is_ragged = any(size % cpu.lanes for size in out.shape)
    arguments = [*out.shape, out.address, 4 * out.strides[0], source.address, 4 * source.strides[1]]
    return Launch(f"transposition {is_ragged}", partial(_emit_transposition, is_ragged), arguments)


def _emit_transposition(is_ragged: bool, kernel: KernelBuilder) -> None:
    build, take, lanes = kernel.build, kernel.argument, kernel.cpu.lanes
    rows, columns, out, out_down, source, source_across = take(), take(), take(POINTER), take(), take(POINTER), take()

    def lines(pointer: ir.Value, stride: ir.Value, first: ir.Value, count: ir.Value, along: ir.Value) -> list[ir.Value]:
        numbers = [build.add(first, INDEX(at)) for at in range(lanes)]
        numbers = [kernel.smaller(each, build.sub(count, INDEX(1))) if is_ragged else each for each in numbers]
        return [kernel.advanced(kernel.element(pointer, along, _FLOAT), each, stride) for each in numbers]

    with kernel.counting(rows, lanes) as row, kernel.counting(columns, lanes) as column:
        of_rows = kernel.first_lanes(build.sub(rows, row), lanes) if is_ragged else None
        of_columns = kernel.first_lanes(build.sub(columns, column), lanes) if is_ragged else None
        kind = ir.VectorType(INT32, lanes)
        square = [kernel.load(each, kind, of_rows) for each in lines(source, source_across, column, columns, row)]
        zipped = [lane + side * lanes for lane in range(lanes) for side in range(2)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(square[: lanes // 2], square[lanes // 2 :], strict=True)
            square = [kernel.shuffled(*pair, order) for pair in pairs for order in (zipped[:lanes], zipped[lanes:])]
        # Backwards, so that the last row is written after the lines past the end, which land on it too.
        for vector, pointer in zip(square[::-1], lines(out, out_down, row, rows, column)[::-1], strict=True):
            kernel.store(vector, pointer, of_columns)


def partition_launch(partition: Partition) -> Launch:
    return Launch("partition", _emit_partition, [partition.flags.numel, partition.flags.address, partition.out.address])


def _emit_partition(kernel: KernelBuilder) -> None:
    build, count, flags, out = kernel.build, kernel.argument(), kernel.argument(POINTER), kernel.argument(POINTER)
    front, back = kernel.variable(INDEX(1)), kernel.variable(count)
    with kernel.counting(count) as index:
        is_set = build.zext(kernel.read(flags, index, BYTE), INDEX)
        for end in (front, back):  # Writing to both ends spares a branch that could not be predicted.
            build.store(index, kernel.element(out, end.get(), INDEX))
        front.set(build.add(front.get(), is_set))
        back.set(build.add(back.get(), build.sub(is_set, INDEX(1))))
    build.store(back.get(), out)
