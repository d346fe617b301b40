"""The table of lowering rules.

A rule gets the op's output, or a list of several, and then every argument of its schema in order. Tensors are views,
and numbers that change from call to call are expressions. An in-place op has the rule of its functional twin.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from pipeline.fused.ir.expressions import DTYPES, Expr, load, scalar
from pipeline.fused.ir.statements import Loop, Statement, flattened
from pipeline.fused.ir.views import View

Rule = Callable[..., Iterable[Statement]]
SomeRule = TypeVar("SomeRule", bound=Rule)
Number = Expr | float
RULES: dict[str, Rule] = {}


class LeftToTorch(Exception):
    """Raised by a rule that does not cover these arguments."""


def rule(*names: str) -> Callable[[SomeRule], SomeRule]:
    """Register a rule for ops, by names such as `sum`, or `max.dim` for one overload."""

    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise LeftToTorch


def operand(value: View | Number, dtype: torch.dtype) -> Expr:
    return (load(value) if isinstance(value, View) else value if isinstance(value, Expr) else scalar(value)).to(dtype)


def lowered(name: str, overload: str, out: object, args: Sequence[object]) -> list[Statement] | None:
    """Return the statements that perform an op, or None if torch must."""
    found = RULES.get(f"{name}.{overload}") or RULES.get(name)
    leaves = flattened([out, args])
    if found is None or any(isinstance(each, complex) for each in leaves):
        return None
    if any(each.dtype not in DTYPES for each in leaves if isinstance(each, View)):
        return None
    try:
        statements = list(found(out, *args))
    except LeftToTorch:
        return None
    return None if any(map(_has_no_kernel, statements)) else statements


def _has_no_kernel(statement: Statement) -> bool:
    if any(0 in view.shape for view in statement.reads + statement.writes):
        return True
    nodes = statement.nodes if isinstance(statement, Loop) else []
    return any(node.op in ("tanh", "erf") and node.dtype != torch.float32 for node in nodes)
