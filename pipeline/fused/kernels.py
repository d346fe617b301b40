"""An MLP's forward and backward passes, each as one compiled call.

At these sizes a BLAS call costs as much as its arithmetic, so the products are done here. Rows are
held in tiles, [tile, feature, TILE], which makes the batch the vector axis of every product: no
weight is transposed, thin layers waste nothing, and a layer's input for one tile fits in L1.

`layout` has a row for each layer, with the columns below. All kernels that call each other are in
this file, because numba's cache sees only a kernel's own file change.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from pipeline.jit import helper, intrinsic, kernel

INPUTS, OUTPUTS, WEIGHT_AT, BIAS_AT, ACTIVATION = range(5)
IDENTITY, TANH, RELU = range(3)
LANES = 8
TILE = 2 * LANES
f32 = np.float32

# LLVM lowers this vector to whatever the CPU has. Left to itself, it would not keep a block of
# sums in registers.
_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Vector(types.Type):
    pass


_VECTOR = _Vector("rlpipe_vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _IR_VECTOR))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _call(builder: Any, name: str, result: Any, args: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


@intrinsic
def _load(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.bitcast(_address(context, builder, signature, args), _IR_VECTOR.as_pointer())
        return builder.load(pointer, align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def _store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(_address(context, builder, signature, args), _IR_VECTOR.as_pointer())
        builder.store(args[2], pointer, align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def _repeat(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = builder.load(_address(context, builder, signature, args))
        first = builder.insert_element(_IR_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _VECTOR(array, types.intp), emit


@intrinsic
def _zeros(_: Any) -> Any:
    return _VECTOR(), lambda *_: _IR_VECTOR(None)


@intrinsic
def _fma(_: Any, left: Any, right: Any, total: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _IR_VECTOR, args)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def _add(_: Any, left: Any, right: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def _sum(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [ir.FloatType()(-0.0), args[0]]
        return _call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType(), operands, fastmath=("reassoc",))

    return types.float32(_VECTOR), emit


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
def _through_activation(gradient: np.ndarray, values: np.ndarray, activation: int) -> None:
    if activation == TANH:
        for i in range(len(values)):
            gradient[i] *= f32(1) - values[i] * values[i]
    elif activation == RELU:
        for i in range(len(values)):
            gradient[i] = f32(0) if values[i] <= f32(0) else gradient[i]


@helper
def _tile_product(
    weights: np.ndarray, at: int, row_step: int, column_step: int, bias_at: int,
    tiles: np.ndarray, source: int, columns: int, target: int, rows: int,
) -> None:  # fmt: skip
    """tiles[target] = matrix @ tiles[source] + bias, four rows at a time. No bias if `bias_at` is -1."""
    for r0 in range(0, rows, 4):
        # Past the end, the last row is computed again; that is cheaper than a loop for the remainder.
        r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
        a0 = a1 = a2 = a3 = _zeros()
        if bias_at >= 0:
            a0, a1 = _repeat(weights, bias_at + r0), _repeat(weights, bias_at + r1)
            a2, a3 = _repeat(weights, bias_at + r2), _repeat(weights, bias_at + r3)
        b0, b1, b2, b3 = a0, a1, a2, a3
        here, x = at, source
        # Not a range, which LLVM unrolls until its indices spill out of the registers.
        while here != at + columns * column_step:
            low, high = _load(tiles, x), _load(tiles, x + LANES)
            w0, w1 = _repeat(weights, here + r0 * row_step), _repeat(weights, here + r1 * row_step)
            w2, w3 = _repeat(weights, here + r2 * row_step), _repeat(weights, here + r3 * row_step)
            a0, a1, a2, a3 = _fma(w0, low, a0), _fma(w1, low, a1), _fma(w2, low, a2), _fma(w3, low, a3)
            b0, b1, b2, b3 = _fma(w0, high, b0), _fma(w1, high, b1), _fma(w2, high, b2), _fma(w3, high, b3)
            here, x = here + column_step, x + TILE
        _store(tiles, target + r0 * TILE, a0)
        _store(tiles, target + r0 * TILE + LANES, b0)
        _store(tiles, target + r1 * TILE, a1)
        _store(tiles, target + r1 * TILE + LANES, b1)
        _store(tiles, target + r2 * TILE, a2)
        _store(tiles, target + r2 * TILE + LANES, b2)
        _store(tiles, target + r3 * TILE, a3)
        _store(tiles, target + r3 * TILE + LANES, b3)


@helper
def _weight_gradient(
    gradient: np.ndarray, at: int, deltas: np.ndarray, delta_at: int, rows: int,
    tiles: np.ndarray, source: int, columns: int, tile_size: int, end: int,
) -> None:  # fmt: skip
    """gradient[row, column] = the sum over the batch of deltas[row] * tiles[column], in blocks of 4 x 2."""
    for r0 in range(0, rows, 4):
        r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
        for c0 in range(0, columns, 2):
            c1 = min(c0 + 1, columns - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = _zeros()
            tile = 0
            while tile < end:
                for half in range(2):
                    x, d = tile + half * LANES + source, tile + half * LANES + delta_at
                    left, right = _load(tiles, x + c0 * TILE), _load(tiles, x + c1 * TILE)
                    d0, d1 = _load(deltas, d + r0 * TILE), _load(deltas, d + r1 * TILE)
                    d2, d3 = _load(deltas, d + r2 * TILE), _load(deltas, d + r3 * TILE)
                    a0, a1, a2, a3 = _fma(d0, left, a0), _fma(d1, left, a1), _fma(d2, left, a2), _fma(d3, left, a3)
                    b0, b1, b2, b3 = _fma(d0, right, b0), _fma(d1, right, b1), _fma(d2, right, b2), _fma(d3, right, b3)
                tile += tile_size
            _put(gradient, at + r0 * columns, c0, c1, a0, b0)
            _put(gradient, at + r1 * columns, c0, c1, a1, b1)
            _put(gradient, at + r2 * columns, c0, c1, a2, b2)
            _put(gradient, at + r3 * columns, c0, c1, a3, b3)


@helper
def _put(gradient: np.ndarray, row_at: int, c0: int, c1: int, left: Any, right: Any) -> None:
    gradient[np.uintp(row_at + c0)] = _sum(left)
    gradient[np.uintp(row_at + c1)] = _sum(right)


@helper
def _fill_tile(tiles: np.ndarray, at: int, rows: np.ndarray, first: int) -> None:
    for feature in range(rows.shape[1]):
        _store(tiles, at + feature * TILE, _zeros())
        _store(tiles, at + feature * TILE + LANES, _zeros())
        for lane in range(min(TILE, len(rows) - first)):
            tiles[np.uintp(at + feature * TILE + lane)] = rows[np.uintp(first + lane), feature]


@helper
def _forward_tile(
    weights: np.ndarray, layout: np.ndarray, x: np.ndarray, first: int, tiles: np.ndarray, at: int
) -> int:
    """Run the rows from `first` through the network. Returns where their outputs are in `tiles`."""
    _fill_tile(tiles, at, x, first)
    for depth in range(len(layout)):
        inputs, outputs = layout[depth, INPUTS], layout[depth, OUTPUTS]
        weight_at, bias_at, target = layout[depth, WEIGHT_AT], layout[depth, BIAS_AT], at + inputs * TILE
        _tile_product(weights, weight_at, inputs, np.intp(1), bias_at, tiles, at, inputs, target, outputs)
        _activate(tiles[target : target + outputs * TILE], layout[depth, ACTIVATION])
        at = target
    return at


@helper
def _forward_row(weights: np.ndarray, layout: np.ndarray, x: np.ndarray, values: np.ndarray) -> int:
    """The same for a single row, which would leave all but one lane of a tile idle."""
    for feature in range(x.shape[1]):
        values[feature] = x[0, feature]
    source = 0
    for depth in range(len(layout)):
        inputs, outputs = layout[depth, INPUTS], layout[depth, OUTPUTS]
        whole, target = inputs - inputs % LANES, source + inputs
        for row in range(outputs):
            at, lanes = layout[depth, WEIGHT_AT] + row * inputs, _zeros()
            for column in range(0, whole, LANES):
                lanes = _fma(_load(weights, at + column), _load(values, source + column), lanes)
            total = _sum(lanes) + weights[layout[depth, BIAS_AT] + row]
            for column in range(whole, inputs):
                total += weights[np.uintp(at + column)] * values[np.uintp(source + column)]
            values[target + row] = total
        _activate(values[target : target + outputs], layout[depth, ACTIVATION])
        source = target
    return source


@kernel("void(f4[::1], i8[:, ::1], f4[:, :], f4[::1], i8, f4[:, ::1])")
def forward(
    weights: np.ndarray, layout: np.ndarray, x: np.ndarray, tiles: np.ndarray, tile_size: int, out: np.ndarray
) -> None:
    """Write the outputs of `x` to `out`. With `tile_size` 0, one tile is reused and nothing is kept for `backward`."""
    if x.shape[1] != layout[0, INPUTS]:
        raise ValueError("The observations do not have the width that the network takes.")
    if len(x) == 1 and tile_size == 0:
        at = _forward_row(weights, layout, x, tiles)
        for feature in range(out.shape[1]):
            out[0, feature] = tiles[at + feature]
        return
    for first in range(0, len(x), TILE):
        at = _forward_tile(weights, layout, x, first, tiles, first // TILE * tile_size)
        for lane in range(min(TILE, len(x) - first)):
            for feature in range(out.shape[1]):
                out[first + lane, feature] = tiles[at + feature * TILE + lane]


@kernel("void(f4[::1], i8[:, ::1], f4[:, ::1], f4[::1], i8, i8[::1])")
def argmax(
    weights: np.ndarray, layout: np.ndarray, x: np.ndarray, tiles: np.ndarray, skip: int, best: np.ndarray
) -> None:
    """Write the index of each row's largest output to `best`, leaving the first `skip` outputs out."""
    if x.shape[1] != layout[0, INPUTS]:
        raise ValueError("The observations do not have the width that the network takes.")
    for first in range(0, len(x), TILE):
        if len(x) == 1:
            at, step = _forward_row(weights, layout, x, tiles), 1
        else:
            at, step = _forward_tile(weights, layout, x, first, tiles, np.intp(0)), TILE
        for lane in range(min(TILE, len(x) - first)):
            start, top = at + skip * step + lane, 0
            for output in range(1, layout[-1, OUTPUTS] - skip):
                top = output if tiles[start + output * step] > tiles[start + top * step] else top
            best[first + lane] = top


@kernel("void(f4[::1], f4[::1], i8[:, ::1], f4[:, ::1], f4[::1], f4[::1], i8)")
def backward(
    weights: np.ndarray, gradient: np.ndarray, layout: np.ndarray, out_gradient: np.ndarray,
    tiles: np.ndarray, deltas: np.ndarray, tile_size: int,
) -> None:  # fmt: skip
    """Write the parameters' gradient, from that of the outputs and the `tiles` that `forward` left."""
    count = (len(out_gradient) + TILE - 1) // TILE
    target = 0
    for depth in range(len(layout)):
        target += layout[depth, INPUTS] * TILE
    for tile in range(count):
        _fill_tile(deltas, tile * tile_size + target, out_gradient, tile * TILE)
    for depth in range(len(layout) - 1, -1, -1):
        inputs, outputs, weight_at = layout[depth, INPUTS], layout[depth, OUTPUTS], layout[depth, WEIGHT_AT]
        source = target - inputs * TILE
        _weight_gradient(
            gradient, weight_at, deltas, target, outputs, tiles, source, inputs, tile_size, count * tile_size
        )
        for row in range(outputs):
            lanes = _zeros()
            for tile in range(count):
                at = tile * tile_size + target + row * TILE
                lanes = _add(lanes, _add(_load(deltas, at), _load(deltas, at + LANES)))
            gradient[layout[depth, BIAS_AT] + row] = _sum(lanes)
        for tile in range(count if depth else 0):
            start, stop = tile * tile_size + source, tile * tile_size + target
            _tile_product(weights, weight_at, np.intp(1), inputs, np.intp(-1), deltas, stop, outputs, start, inputs)
            _through_activation(deltas[start:stop], tiles[start:stop], layout[depth - 1, ACTIVATION])
        target = source
