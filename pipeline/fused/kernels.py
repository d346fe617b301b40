"""An MLP's forward and backward passes, each as one compiled call.

At these sizes a BLAS call costs as much as its arithmetic, so the products are done here. Rows are
held in tiles, [tile, feature, TILE], which makes the batch the vector axis: no weight is transposed,
and thin layers waste little.

`layout` has a row for each layer, with the columns below. All kernels that call each other are in
this file, because numba's cache sees only a kernel's own file change.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from pipeline.system.jit import cpu_has, helper, intrinsic, kernel

INPUTS, OUTPUTS, WEIGHT_AT, BIAS_AT, ACTIVATION = range(5)
IDENTITY, TANH, RELU = range(3)
# A block of sums is HEIGHT rows of two vectors, and leaves just enough registers for its operands.
LANES, HEIGHT = (16, 8) if cpu_has("avx512f") else (8, 6)
TILE = 2 * LANES
_FEW_ROWS = 3  # Up to here, rows go one by one, because they would leave most of a tile idle.
f32 = np.float32

# LLVM lowers this vector to whatever the CPU has. Left to itself, it would not keep a block of
# sums in registers.
_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_IR_BLOCK = ir.ArrayType(_IR_VECTOR, 2 * HEIGHT)
_IR_INDEX = ir.IntType(32)


class _InRegisters(types.Type):
    pass


_VECTOR, _BLOCK = _InRegisters("rlpipe_vector"), _InRegisters("rlpipe_block")
register_model(_InRegisters)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _IR_VECTOR if kind == _VECTOR else _IR_BLOCK)
)


def _operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments, with a pointer to its data in place of each array."""
    return [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, args, strict=True)
    ]


def _emitting(signature: Any, emit: Callable[..., Any]) -> Any:
    return signature, lambda context, builder, *call: emit(builder, *_operands(context, builder, *call))


def _call(builder: Any, name: str, result: Any, args: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _vector_at(builder: Any, data: Any, at: Any, half: int = 0) -> Any:
    return builder.bitcast(builder.gep(data, [builder.add(at, at.type(half * LANES))]), _IR_VECTOR.as_pointer())


def _shuffled(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_IR_INDEX, LANES)(order))


def _repeated(builder: Any, data: Any, at: Any) -> Any:
    first = builder.insert_element(_IR_VECTOR(ir.Undefined), builder.load(builder.gep(data, [at])), _IR_INDEX(0))
    return _shuffled(builder, first, first, [0] * LANES)


def _multiply_add(builder: Any, *operands: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _IR_VECTOR, operands)


def _block_rows(builder: Any, at: Any, step: Any, rows: Any) -> Iterator[tuple[int, Any]]:
    """Past `rows`, the last row comes again; that is cheaper than a loop for the remainder."""
    last = builder.sub(rows, rows.type(1))
    for row in range(HEIGHT):
        bounded = builder.select(builder.icmp_signed("<", last, last.type(row)), last, last.type(row))
        yield row, builder.add(at, builder.mul(bounded, step))


@intrinsic
def _load(_: Any, array: Any, at: Any) -> Any:
    return _emitting(
        _VECTOR(array, types.intp), lambda builder, *where: builder.load(_vector_at(builder, *where), align=4)
    )


@intrinsic
def _store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(builder: Any, data: Any, at: Any, lanes: Any) -> None:
        builder.store(lanes, _vector_at(builder, data, at), 4)

    return _emitting(types.void(array, types.intp, _VECTOR), emit)


@intrinsic
def _zeros(_: Any) -> Any:
    return _VECTOR(), lambda *_: _IR_VECTOR(None)


@intrinsic
def _fma(_: Any, left: Any, right: Any, total: Any) -> Any:
    return _emitting(_VECTOR(_VECTOR, _VECTOR, _VECTOR), _multiply_add)


@intrinsic
def _sum(_: Any, vector: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        operands = [ir.FloatType()(-0.0), lanes]
        return _call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType(), operands, fastmath=("reassoc",))

    return _emitting(types.float32(_VECTOR), emit)


@intrinsic
def _zero_block(_: Any) -> Any:
    return _BLOCK(), lambda *_: _IR_BLOCK(None)


@intrinsic
def _bias_block(_: Any, array: Any, at: Any, rows: Any) -> Any:
    def emit(builder: Any, data: Any, at: Any, rows: Any) -> Any:
        block = _IR_BLOCK(None)
        for row, here in _block_rows(builder, at, at.type(1), rows):
            for half in range(2):
                block = builder.insert_value(block, _repeated(builder, data, here), 2 * row + half)
        return block

    return _emitting(_BLOCK(array, types.intp, types.intp), emit)


@intrinsic
def _add_outer(_: Any, block: Any, left: Any, at: Any, step: Any, rows: Any, right: Any, right_at: Any) -> Any:
    """block[row, lane] + left[at + row * step] * right[right_at + lane]"""

    def emit(builder: Any, block: Any, left: Any, at: Any, step: Any, rows: Any, right: Any, right_at: Any) -> Any:
        halves = [builder.load(_vector_at(builder, right, right_at, half), align=4) for half in range(2)]
        for row, here in _block_rows(builder, at, step, rows):
            factor = _repeated(builder, left, here)
            for index, lanes in enumerate(halves, 2 * row):
                total = _multiply_add(builder, factor, lanes, builder.extract_value(block, index))
                block = builder.insert_value(block, total, index)
        return block

    return _emitting(_BLOCK(_BLOCK, left, types.intp, types.intp, types.intp, right, types.intp), emit)


@intrinsic
def _store_block(_: Any, array: Any, at: Any, step: Any, rows: Any, block: Any) -> Any:
    def emit(builder: Any, data: Any, at: Any, step: Any, rows: Any, block: Any) -> None:
        for row, here in _block_rows(builder, at, step, rows):
            for half in range(2):
                builder.store(builder.extract_value(block, 2 * row + half), _vector_at(builder, data, here, half), 4)

    return _emitting(types.void(array, types.intp, types.intp, types.intp, _BLOCK), emit)


@intrinsic
def _transpose(_: Any, source: Any, source_at: Any, target: Any, target_at: Any) -> Any:
    """A square of LANES by LANES, whose rows are TILE apart on both sides."""

    def emit(builder: Any, source: Any, source_at: Any, target: Any, target_at: Any) -> None:
        rows = [builder.load(_vector_at(builder, source, source_at, 2 * row), align=4) for row in range(LANES)]
        zipped = [lane + side * LANES for lane in range(LANES) for side in range(2)]
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [_shuffled(builder, *pair, order) for pair in pairs for order in (zipped[:LANES], zipped[LANES:])]
        for row, lanes in enumerate(rows):
            builder.store(lanes, _vector_at(builder, target, target_at, 2 * row), 4)

    return _emitting(types.void(source, types.intp, target, types.intp), emit)


@helper
def _tanh(x: Any) -> Any:
    """A rational fit on [-9, 9], good to 4e-7 in float32. Unlike libm's tanh, it vectorises."""
    x = f32(9) if x > f32(9) else (f32(-9) if x < f32(-9) else x)
    z = x * x
    p = f32(1.338397369e-1) + z * (f32(3.498988240e-3) + z * (f32(2.066113288e-5) + z * f32(1.341964048e-8)))
    q = f32(4.671729517e-1) + z * (f32(2.589017660e-2) + z * (f32(3.291025528e-4) + z * f32(7.804655507e-7)))
    return x * (f32(1) + z * p) / (f32(1) + z * q)


@helper
def _activate(values: np.ndarray, activation: int) -> None:
    if activation == TANH:
        for i in range(len(values)):
            values[i] = _tanh(values[i])
    elif activation == RELU:
        for i in range(len(values)):
            values[i] = f32(0) if values[i] < f32(0) else values[i]  # This way round, NaN passes.


@helper
def _through_activation(values: np.ndarray, gradient: np.ndarray, activation: int) -> None:
    """Replace an activation's values by the gradient of its inputs."""
    if activation == TANH:
        for i in range(len(values)):
            values[i] = gradient[i] * (f32(1) - values[i] * values[i])
    else:
        for i in range(len(values)):
            passed = gradient[i]
            values[i] = f32(0) if values[i] <= f32(0) else passed


@helper
def _tile_product(
    weights: np.ndarray, at: int, row_step: int, column_step: int, bias_at: int,
    tiles: np.ndarray, source: int, columns: int, out: np.ndarray, target: int, rows: int,
) -> None:  # fmt: skip
    """out[target] = matrix @ tiles[source] + bias. No bias if `bias_at` is -1."""
    row = 0
    while row < rows:  # Not ranges, which LLVM unrolls until its indices spill out of the registers.
        block = _bias_block(weights, bias_at + row, rows - row) if bias_at >= 0 else _zero_block()
        here, x = at + row * row_step, source
        while x != source + columns * TILE:
            block = _add_outer(block, weights, here, row_step, rows - row, tiles, x)
            here, x = here + column_step, x + TILE
        _store_block(out, target + row * TILE, TILE, rows - row, block)
        row += HEIGHT


@helper
def _wide_gradient(
    gradient: np.ndarray, at: int, tiles: np.ndarray, delta_at: int, rows: int, source: int, columns: int,
    tile_size: int, count: int, panel: np.ndarray,
) -> None:  # fmt: skip
    """gradient[row, column] = the sum over the batch of delta[row] * source[column], for TILE columns or more."""
    for start in range(0, columns, TILE):
        column = min(start, columns - TILE)
        for square in range(4 * count):
            tile, down, across = square >> 2, (square >> 1 & 1) * LANES, (square & 1) * LANES
            here = tile * tile_size + source + (column + across) * TILE + down
            _transpose(tiles, here, panel, (tile * TILE + down) * TILE + across)
        row = 0
        while row < rows:
            block, x, here = _zero_block(), 0, delta_at + row * TILE
            while x != count * TILE * TILE:
                end = here + TILE
                while here != end:
                    block = _add_outer(block, tiles, here, TILE, rows - row, panel, x)
                    here, x = here + 1, x + TILE
                here += tile_size - TILE
            _store_block(gradient, at + row * columns + column, columns, rows - row, block)
            row += HEIGHT


@helper
def _dots(
    gradient: np.ndarray, at: int, tiles: np.ndarray, many: int, count: int, one: np.ndarray, one_at: int,
    one_step: int, tile_size: int, end: int,
) -> None:  # fmt: skip
    """gradient[at + i] = the sum over the batch of feature i from `many` times `one`, for `count` features."""
    i0 = 0
    while i0 < count:
        i1, i2, i3 = min(i0 + 1, count - 1), min(i0 + 2, count - 1), min(i0 + 3, count - 1)
        a0 = a1 = a2 = a3 = _zeros()
        x, y = many, one_at
        while x != many + end:
            low, high = _load(one, y), _load(one, y + LANES)
            a0 = _fma(_load(tiles, x + i0 * TILE), low, _fma(_load(tiles, x + i0 * TILE + LANES), high, a0))
            a1 = _fma(_load(tiles, x + i1 * TILE), low, _fma(_load(tiles, x + i1 * TILE + LANES), high, a1))
            a2 = _fma(_load(tiles, x + i2 * TILE), low, _fma(_load(tiles, x + i2 * TILE + LANES), high, a2))
            a3 = _fma(_load(tiles, x + i3 * TILE), low, _fma(_load(tiles, x + i3 * TILE + LANES), high, a3))
            x, y = x + tile_size, y + one_step
        gradient[np.uintp(at + i0)], gradient[np.uintp(at + i1)] = _sum(a0), _sum(a1)
        gradient[np.uintp(at + i2)], gradient[np.uintp(at + i3)] = _sum(a2), _sum(a3)
        i0 += 4


@helper
def _fill_tile(tiles: np.ndarray, at: int, rows: np.ndarray, first: int) -> None:
    lanes = min(TILE, len(rows) - first)
    for feature in range(rows.shape[1]):
        lane = 0
        while lane < TILE:
            value = rows[np.uintp(first + lane), np.uintp(feature)] if lane < lanes else f32(0)
            tiles[np.uintp(at + feature * TILE + lane)] = value
            lane += 1


@helper
def _empty_tile(tiles: np.ndarray, at: int, rows: np.ndarray, first: int) -> None:
    for feature in range(rows.shape[1]):
        lane = 0
        while lane < TILE and first + lane < len(rows):
            rows[np.uintp(first + lane), np.uintp(feature)] = tiles[np.uintp(at + feature * TILE + lane)]
            lane += 1


@helper
def _forward(
    weights: np.ndarray, layout: np.ndarray, x: np.ndarray, tiles: np.ndarray, tile_size: int, out: np.ndarray
) -> None:
    if x.shape[1] != layout[0, INPUTS]:
        raise ValueError("The observations do not have the width that the network takes.")
    for first in range(0, len(x), TILE):
        at = first // TILE * tile_size
        _fill_tile(tiles, at, x, first)
        for depth in range(len(layout)):
            inputs, outputs = layout[depth, INPUTS], layout[depth, OUTPUTS]
            weight_at, bias_at, target = layout[depth, WEIGHT_AT], layout[depth, BIAS_AT], at + inputs * TILE
            _tile_product(weights, weight_at, inputs, np.intp(1), bias_at, tiles, at, inputs, tiles, target, outputs)
            _activate(tiles[target : target + outputs * TILE], layout[depth, ACTIVATION])
            at = target
        _empty_tile(tiles, at, out, first)


@helper
def _forward_row(weights: np.ndarray, layout: np.ndarray, values: np.ndarray) -> int:
    """From the inputs at the start of `values`. Returns where the outputs are."""
    source = 0
    for depth in range(len(layout)):
        inputs, outputs = layout[depth, INPUTS], layout[depth, OUTPUTS]
        whole, target = inputs - inputs % LANES, source + inputs
        for row in range(outputs):
            at, total = layout[depth, WEIGHT_AT] + row * inputs, weights[np.uintp(layout[depth, BIAS_AT] + row)]
            lanes, column = _zeros(), 0
            while column != whole:
                lanes = _fma(_load(weights, at + column), _load(values, source + column), lanes)
                column += LANES
            total += _sum(lanes) if whole else f32(0)
            for rest in range(inputs % LANES):
                total += weights[np.uintp(at + whole + rest)] * values[np.uintp(source + whole + rest)]
            values[np.uintp(target + row)] = total
        _activate(values[target : target + outputs], layout[depth, ACTIVATION])
        source = target
    return source


@kernel("void(f4[::1], i8[:, ::1], f4[:, ::1], f4[::1], f4[:, ::1])")
def predict(weights: np.ndarray, layout: np.ndarray, x: np.ndarray, tile: np.ndarray, out: np.ndarray) -> None:
    """Write the outputs of `x` to `out`, with room for one tile."""
    if len(x) > _FEW_ROWS or x.shape[1] != layout[0, INPUTS]:
        _forward(weights, layout, x, tile, np.intp(0), out)
        return
    for row in range(len(x)):
        for feature in range(x.shape[1]):
            tile[feature] = x[row, feature]
        at = _forward_row(weights, layout, tile)
        for feature in range(out.shape[1]):
            out[row, feature] = tile[np.uintp(at + feature)]


@kernel("void(f4[::1], i8[:, ::1], f4[:, ::1], f4[::1], i8, f4[:, ::1])", nogil=True)
def forward(
    weights: np.ndarray, layout: np.ndarray, x: np.ndarray, tiles: np.ndarray, tile_size: int, out: np.ndarray
) -> None:
    """Write the outputs of `x` to `out`, and leave in `tiles` what `backward` needs."""
    _forward(weights, layout, x, tiles, tile_size, out)


@helper
def _copy(source: np.ndarray, source_at: int, target: np.ndarray, target_at: int, count: int) -> None:
    for i in range(count // LANES):
        _store(target, target_at + i * LANES, _load(source, source_at + i * LANES))


@helper
def _pack_live_rows(
    weights: np.ndarray, at: int, columns: int, packed: np.ndarray, tiles: np.ndarray, delta_at: int, rows: int,
    tile_size: int, end: int, live: np.ndarray,
) -> int:  # fmt: skip
    """Note in `live` the rows with any delta, move their deltas together, and copy their weights to `packed`."""
    count = 0
    for row in range(rows):
        squares, here = _zeros(), delta_at + row * TILE
        while here < end:
            low, high = _load(tiles, here), _load(tiles, here + LANES)
            squares, here = _fma(low, low, _fma(high, high, squares)), here + tile_size
        if _sum(squares) != 0:
            here = delta_at
            while here < end and count != row:
                _copy(tiles, here + row * TILE, tiles, here + count * TILE, np.intp(TILE))
                here += tile_size
            _copy(weights, at + row * columns, packed, count * columns, columns)
            live[count], count = row, count + 1
    return count


@helper
def _unpack_rows(gradient: np.ndarray, at: int, rows: int, columns: int, live: np.ndarray, count: int) -> None:
    for row in range(rows - 1, -1, -1):
        if count and live[count - 1] == row:
            count -= 1
            _copy(gradient, at + count * columns, gradient, at + row * columns, columns)
        else:
            for i in range(columns // LANES):
                _store(gradient, at + row * columns + i * LANES, _zeros())


@kernel(
    "void(f4[::1], f4[::1], i8[:, ::1], f4[:, ::1], f4[:, ::1], f4[::1], i8, f4[::1], f4[::1], i8[::1])", nogil=True
)
def backward(
    weights: np.ndarray, gradient: np.ndarray, layout: np.ndarray, out_gradient: np.ndarray, x_gradient: np.ndarray,
    tiles: np.ndarray, tile_size: int, scratch: np.ndarray, packed: np.ndarray, live: np.ndarray,
) -> None:  # fmt: skip
    """From the outputs' gradient, write that of the parameters and that of the last inputs. Either may be empty.

    It uses up the `tiles` that `forward` left. `scratch` has room for a tile, or TILE numbers for each row;
    `packed` for a layer's weights; and `live` for its outputs.
    """
    count = (len(out_gradient) + TILE - 1) // TILE
    one, none = np.intp(1), np.intp(0)  # For a literal, numba would compile each helper once more.
    end, target = count * tile_size, none
    for depth in range(len(layout)):
        target += layout[depth, INPUTS] * TILE
    for tile in range(count):
        _fill_tile(tiles, tile * tile_size + target, out_gradient, tile * TILE)
    for depth in range(len(layout) - 1, -1, -1):
        inputs, outputs, at = layout[depth, INPUTS], layout[depth, OUTPUTS], layout[depth, WEIGHT_AT]
        source, matrix, matrix_at, rows = target - inputs * TILE, weights, at, outputs
        if len(gradient):
            for lane in range(TILE):
                scratch[lane] = 1
            _dots(gradient, layout[depth, BIAS_AT], tiles, target, outputs, scratch, none, none, tile_size, end)
        # A third of a deeper layer's ReLUs are often off for the whole batch.
        is_packed = depth > 0 and layout[depth, ACTIVATION] == RELU and inputs % LANES == 0 and len(out_gradient) >= 64
        if is_packed:
            rows = _pack_live_rows(weights, at, inputs, packed, tiles, target, outputs, tile_size, end, live)
            matrix, matrix_at = packed, none
        if len(gradient):
            if inputs >= TILE and rows > 2:
                _wide_gradient(gradient, at, tiles, target, rows, source, inputs, tile_size, count, scratch)
            else:
                for row in range(rows):
                    delta = target + row * TILE
                    _dots(gradient, at + row * inputs, tiles, source, inputs, tiles, delta, tile_size, tile_size, end)
            if is_packed:
                _unpack_rows(gradient, at, outputs, inputs, live, rows)
        wanted = inputs if depth else x_gradient.shape[1]
        for tile in range(count if wanted else 0):
            start, stop, first = tile * tile_size + source, tile * tile_size + target, matrix_at + inputs - wanted
            _tile_product(matrix, first, one, inputs, -one, tiles, stop, rows, scratch, none, wanted)
            if depth:
                _through_activation(tiles[start:stop], scratch, layout[depth - 1, ACTIVATION])
            else:
                _empty_tile(scratch, none, x_gradient, tile * TILE)
        target = source
