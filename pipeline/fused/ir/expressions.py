"""Expressions over single elements, which a loop evaluates at each of its indices."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.fused.ir.views import View

REDUCTIONS = ("sum", "max", "min")
DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@dataclass(eq=False, slots=True)
class Expr:
    """An operation and its operands. A Python number beside an `Expr` becomes a literal of its dtype.

    Attributes:
        view: What a `load` or a `gather` reads.
        value: A literal's number. For the load of a constant, it is what that holds.
    """

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...] = ()
    view: View | None = None
    value: float | None = None

    def like(self, other: Operand) -> Expr:
        return other.to(self.dtype) if isinstance(other, Expr) else literal(other, self.dtype)

    def to(self, dtype: torch.dtype) -> Expr:
        return self if dtype == self.dtype else Expr("cast", dtype, (self,), value=self.value)

    def bits_as(self, dtype: torch.dtype) -> Expr:
        return Expr("bitcast", dtype, (self,))

    def apply(self, op: str, *others: Operand) -> Expr:
        return Expr(op, self.dtype, (self, *map(self.like, others)))

    def compare(self, op: str, other: Operand) -> Expr:
        return Expr(op, torch.bool, (self, self.like(other)))

    def __add__(self, other: Operand) -> Expr:
        return self.apply("or" if self.dtype == torch.bool else "add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self.apply("neg") if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Expr:
        return self.apply("fabs") if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __and__(self, other: Operand) -> Expr:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", other)

    def __invert__(self) -> Expr:
        return self.apply("xor", -1)

    def __lt__(self, other: Operand) -> Expr:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Expr:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Expr:
        return self.compare(">=", other)

    def eq(self, other: Operand) -> Expr:
        return self.compare("==", other)

    def ne(self, other: Operand) -> Expr:
        return self.compare("!=", other)

    def is_nan(self) -> Expr:
        return self.ne(self)

    def exp(self) -> Expr:
        return self.apply("exp")

    def log(self) -> Expr:
        return self.apply("log")

    def sqrt(self) -> Expr:
        return self.apply("sqrt")

    def sum(self) -> Expr:
        """Sum over the loop's reduced dimensions."""
        return self.apply("sum")

    __radd__, __rmul__ = __add__, __mul__


Operand = Expr | float


def load(view: View) -> Expr:
    return Expr("load", view.dtype, view=view)


def gather(view: View, offset: Expr) -> Expr:
    """Read `offset` elements further on than `load` would. The offset must come from `checked` indices."""
    return Expr("gather", view.dtype, (offset,), view)


def literal(value: float, dtype: torch.dtype) -> Expr:
    return Expr("literal", dtype, value=value)


def scalar(value: float) -> Expr:
    """Read a number from memory, so that steps which differ only in it share their kernels."""
    code, dtype = ("d", torch.float64) if isinstance(value, float) else ("q", torch.int64)
    return Expr("load", dtype, view=View.constant(struct.pack(code, value), (), dtype), value=value)


def positions(size: int, trailing: int = 0) -> Expr:
    """Return the loop's index along the dimension that has this many others after it."""
    return load(View.constant(np.arange(size, dtype=np.int64).tobytes(), (size, *[1] * trailing), torch.int64))


def where(condition: Expr, one: Operand, other: Operand) -> Expr:
    typed = one if isinstance(one, Expr) else other
    assert isinstance(typed, Expr)
    return Expr("where", typed.dtype, (condition, typed.like(one), typed.like(other)))


def maximum(one: Expr, other: Operand) -> Expr:
    """Return the larger one, or NaN if either is."""
    return where((one > other) | one.is_nan(), one, other)


def minimum(one: Expr, other: Operand) -> Expr:
    return where((one < other) | one.is_nan(), one, other)


def checked(value: Expr, holds: Expr, harmless: float = 0) -> Expr:
    """Return the value. Where the condition does not hold, the kernel goes on with a harmless one, and then fails."""
    return Expr("checked", value.dtype, (where(holds, value, harmless), holds))


def nodes_of(roots: Iterable[Expr]) -> list[Expr]:
    """List each node once, after its operands."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for each in node.args:
                visit(each)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def substituted(roots: Iterable[Expr], replacement: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Rebuild expressions with other nodes in place of those for which `replacement` gives one."""
    roots, new = list(roots), dict[Expr, Expr]()
    for node in nodes_of(roots):
        args = tuple(new[each] for each in node.args)
        new[node] = replacement(node) or (Expr(node.op, node.dtype, args, node.view, node.value) if args else node)
    return [new[root] for root in roots]
