"""The kernel that checks a step's guards, by calling Python's C API for each row of a table."""

import ctypes
from collections.abc import Iterable
from enum import IntFlag
from typing import NamedTuple

from llvmlite import ir

from pipeline.fused.codegen.builder import INDEX, INT32, POINTER, KernelBuilder
from pipeline.fused.codegen.native import Launch

_PY_EQ = 2


class Match(IntFlag):
    """What may differ from the expected object, and whether the result is a reference that must be released."""

    IDENTITY = 0
    VALUE = 1
    TYPE = 2
    IS_OWNED = 4


class Comparison(NamedTuple):
    """Expects this result of `function(one, other)`. Objects are given by their ids, and must stay alive."""

    function: str
    one: int
    other: int
    expected: int
    match: Match = Match.IDENTITY


def comparisons_launch(comparisons: Iterable[Comparison]) -> Launch:
    """Return a kernel that fails at the first difference. It must be called with the GIL."""
    rows = [number for name, *numbers in comparisons for number in (_address(name), *numbers)]
    helpers = map(_address, ("PyObject_RichCompareBool", "Py_DecRef", "PyErr_Clear"))
    return Launch("comparisons", _emit, [*helpers, object.__basicsize__ // 8 - 1, len(rows), *rows])


def _address(name: str, known: dict[str, int] = {}) -> int:  # noqa: B006
    if name not in known:
        known[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    return known[name]


def _emit(kernel: KernelBuilder) -> None:
    build = kernel.build
    compare, release, clear_error, type_at, end = (kernel.argument() for _ in range(5))

    def has(match: ir.Value, flag: Match) -> ir.Value:
        return build.icmp_signed("!=", build.and_(match, INDEX(int(flag))), INDEX(0))

    with kernel.counting(end, len(Comparison._fields)) as at:
        row = kernel.element(kernel.arguments, build.add(at, INDEX(5)), INDEX)
        function, one, other, expected, match = (kernel.read(row, INDEX(each), INDEX) for each in range(5))
        found = kernel.call_address(function, INDEX, [one, other], [INDEX] * 2)
        agrees, exists = (
            kernel.variable(build.icmp_signed("==", found, expected)),
            build.icmp_signed("!=", found, INDEX(0)),
        )
        with build.if_then(
            build.and_(build.not_(agrees.get()), build.and_(exists, has(match, Match.VALUE | Match.TYPE)))
        ):
            kinds = [kernel.read(build.inttoptr(each, POINTER), type_at, INDEX) for each in (found, expected)]
            agrees.set(build.icmp_signed("==", *kinds))
            with build.if_then(build.and_(agrees.get(), has(match, Match.VALUE))):
                is_equal = kernel.call_address(compare, INT32, [found, expected, INT32(_PY_EQ)], [INDEX, INDEX, INT32])
                agrees.set(build.icmp_signed("==", is_equal, INT32(1)))
        with build.if_then(has(match, Match.IS_OWNED)):
            kernel.call_address(release, ir.VoidType(), [found], [INDEX])
        with build.if_then(build.not_(agrees.get()), likely=False):
            kernel.call_address(clear_error, ir.VoidType(), [], [])
            build.ret(INDEX(1))
