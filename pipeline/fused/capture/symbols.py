"""Stand-ins for numbers that change from call to call, such as a learning rate, so that no change needs a new capture.

Arithmetic on a stand-in gives another. Whatever needs its plain value, as a branch does, makes that value a condition
of the program.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

Evaluate = Callable[[Sequence[Any]], Any]  # Computes a number from a call's arguments and from Python state.


class Host(Protocol):
    def require(self, symbol: Symbol) -> None:
        """Note that the program holds only while the symbol has its present value."""

    def computed(self, function: Callable[..., object], operands: Sequence[object]) -> Tensor:
        """Record an operator on numbers, some of which are tensors."""


class Symbol:
    """A number, and its `source`: how to compute it before a call, or the float64 tensor that holds it during one.

    Its further methods are those that torch asks of the node of a `SymFloat`.
    """

    def __init__(self, host: Host, value: Any, source: Evaluate | Tensor) -> None:
        self.host, self.value, self.source = host, value, source

    def stand_in(self) -> object:
        return {float: VaryingFloat, int: VaryingInt}.get(type(self.value), Symbol.pinned)(self)

    def pinned(self, *location: object) -> Any:
        self.host.require(self)
        return self.value

    guard_float = guard_bool = bool_ = pinned

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_int(self) -> bool:
        return False

    def wrap_float(self, value: float) -> Symbol:
        return Symbol(self.host, value, lambda _: value)

    def eq(self, other: Symbol) -> Symbol:
        return _combined(operator.eq, self, other)

    def str(self) -> object:
        return repr(self.value)


def _combined(function: Callable[..., object], *operands: Symbol | float) -> Symbol:
    symbols = [each for each in operands if isinstance(each, Symbol)]
    host, value = symbols[0].host, function(*(each.value if isinstance(each, Symbol) else each for each in operands))
    if any(isinstance(each.source, Tensor) for each in symbols):
        given = [
            each
            if not isinstance(each, Symbol)
            else each.source
            if isinstance(each.source, Tensor)
            else each.stand_in()
            for each in operands
        ]
        return Symbol(host, value, host.computed(function, given))
    first, *others = (each.source if isinstance(each, Symbol) else _constant(each) for each in operands)
    assert callable(first)
    if not others:
        return Symbol(host, value, lambda args: function(first(args)))
    (second,) = others
    assert callable(second)
    if not isinstance(constant := operands[1], Symbol):
        return Symbol(host, value, lambda args: function(first(args), constant))
    return Symbol(host, value, lambda args: function(first(args), second(args)))


def _constant(value: float) -> Evaluate:
    return lambda _: value


def _operator(function: Callable[..., object], *, is_reflected: bool = False) -> Callable[..., object]:
    def method(self: Varying, *others: object) -> object:
        operands = [self.node, *(each.node if isinstance(each, Varying) else each for each in others)]
        is_plain = all(type(each) in (Symbol, int, float, bool) for each in operands)
        if not is_plain and isinstance(others[0], Tensor) and self.node.is_float():
            return NotImplemented  # The tensor's own method hands it to the op.
        if not is_plain and isinstance(tensor := others[0], Tensor) and function in _ON_TENSORS:
            with torch._C.DisableTorchFunction():
                is_float = tensor.is_floating_point()
            if is_float:
                return function(*[self * 1.0, tensor][:: -1 if is_reflected else 1])  # type: ignore[operator]
        is_symbolic = is_plain and (function in _ON_TENSORS or not any(map(_is_in_tensor, operands)))
        operands = (
            operands if is_symbolic else [each.pinned() if isinstance(each, Symbol) else each for each in operands]
        )
        operands = operands[::-1] if is_reflected else operands
        return _combined(function, *operands).stand_in() if is_symbolic else function(*operands)  # type: ignore[arg-type]

    return method


def _is_in_tensor(operand: object) -> bool:
    return isinstance(operand, Symbol) and isinstance(operand.source, Tensor)


def _on_value(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args, **kwargs: function(self.node.pinned(), *args, **kwargs)


class Varying:
    """Passes for its number, also with `isinstance`."""

    __array_ufunc__ = None

    def __init__(self, node: Symbol) -> None:
        self.node = node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.node.value)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __getattr__(self, name: str) -> object:
        getattr(self.node.value, name)  # To ask for what a number lacks does not depend on its value.
        return getattr(self.node.pinned(), name)


class VaryingFloat(Varying, torch.SymFloat):
    """Reaches torch's ops as it is."""


class VaryingInt(Varying):
    __index__ = _on_value(operator.index)

    def passed_to(self, function: Callable[[int], float]) -> object:
        """Return a stand-in for the result of a function that depends on this number alone."""
        return _combined(function, self.node).stand_in()


_ON_TENSORS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg, operator.abs)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (float, int, round, hash, repr, str, format):
    setattr(Varying, f"__{_function.__name__}__", _on_value(_function))
