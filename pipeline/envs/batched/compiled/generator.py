"""`self.np_random` in compiled code: NumPy's generator, on a PCG64 state that lies in the env's record.

It gives the numbers that the Python env draws from the same seed, and saving the records saves it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORDS = 6  # The state and the increment, of 128 bits each; whether half a draw is left over; and that half.
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_HALF, _WORD, _STATE = ir.IntType(32), ir.IntType(64), ir.IntType(128)


def words_of(generator: np.random.Generator) -> list[int]:
    state = generator.bit_generator.state
    wide = [word for each in ("state", "inc") for word in reversed(divmod(state["state"][each], 1 << 64))]
    return [*wide, state["has_uint32"], state["uinteger"]]


def generator_of(words: np.ndarray) -> np.random.Generator:
    low, high, low_increment, high_increment, has_half, half = words.tolist()
    wide = {"state": high << 64 | low, "inc": high_increment << 64 | low_increment}
    generator = np.random.default_rng(0)
    generator.bit_generator.state = {"bit_generator": "PCG64", "state": wide, "has_uint32": has_half, "uinteger": half}
    return generator


@intrinsic
def generator_at(typing_context: object, address: types.Type) -> tuple[object, Callable[..., ir.Value]]:
    """Make a generator of the words at an address."""
    kind = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")

    def emit(context: Any, builder: ir.IRBuilder, signature: object, arguments: list[ir.Value]) -> ir.Value:
        bits = cgutils.create_struct_proxy(types.NumPyRandomBitGeneratorType("bit_generator"))(context, builder)
        bits.state = arguments[0]
        for name, function in _functions(builder.module).items():
            setattr(bits, f"fnptr_{name}", builder.ptrtoint(function, _WORD))
        generator = cgutils.create_struct_proxy(kind)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return kind(address), emit


def _functions(module: ir.Module) -> dict[str, ir.Function]:
    kinds = {"next_uint64": _WORD, "next_uint32": _HALF, "next_double": ir.DoubleType()}
    if "pcg_next_uint64" in module.globals:
        return {name: module.globals[f"pcg_{name}"] for name in kinds}
    functions = {
        name: ir.Function(module, ir.FunctionType(each, [_WORD]), f"pcg_{name}") for name, each in kinds.items()
    }
    for function, emit in zip(functions.values(), (_emit_word, _emit_half, _emit_double), strict=True):
        function.linkage = "internal"
        emit(ir.IRBuilder(function.append_basic_block()), function.args[0], functions["next_uint64"])
    return functions


def _place(builder: ir.IRBuilder, address: ir.Value, word: int, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(builder.add(address, _WORD(8 * word)), kind.as_pointer())


def _emit_word(builder: ir.IRBuilder, address: ir.Value, next_word: ir.Function) -> None:
    place, increment = _place(builder, address, 0, _STATE), builder.load(_place(builder, address, 2, _STATE), align=8)
    state = builder.add(builder.mul(builder.load(place, align=8), _STATE(_MULTIPLIER)), increment)
    builder.store(state, place, align=8)
    high = builder.trunc(builder.lshr(state, _STATE(64)), _WORD)
    folded, turn = builder.xor(high, builder.trunc(state, _WORD)), builder.lshr(high, _WORD(58))
    back = builder.and_(builder.neg(turn), _WORD(63))
    builder.ret(builder.or_(builder.lshr(folded, turn), builder.shl(folded, back)))


def _emit_half(builder: ir.IRBuilder, address: ir.Value, next_word: ir.Function) -> None:
    has_half, half = _place(builder, address, 4, _WORD), _place(builder, address, 5, _WORD)
    with builder.if_then(builder.icmp_unsigned("!=", builder.load(has_half), _WORD(0))):
        builder.store(_WORD(0), has_half)
        builder.ret(builder.trunc(builder.load(half), _HALF))
    word = builder.call(next_word, [address])
    builder.store(_WORD(1), has_half)
    builder.store(builder.lshr(word, _WORD(32)), half)
    builder.ret(builder.trunc(word, _HALF))


def _emit_double(builder: ir.IRBuilder, address: ir.Value, next_word: ir.Function) -> None:
    top = builder.uitofp(builder.lshr(builder.call(next_word, [address]), _WORD(11)), ir.DoubleType())
    builder.ret(builder.fmul(top, ir.DoubleType()(2.0**-53)))
