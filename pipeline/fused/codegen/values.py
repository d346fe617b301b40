"""Emits the vector instructions for an expression."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from llvmlite import ir

from pipeline.fused.codegen.builder import BYTE, KernelBuilder, mangled, register_type
from pipeline.fused.codegen.elementary import IN_FLOAT32
from pipeline.fused.ir.expressions import Expr

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem", "neg": "fneg"}
_ON_INTEGERS = {
    **{name: name for name in ("add", "sub", "mul", "xor", "shl")},
    "and": "and_",
    "or": "or_",
    "shr": "ashr",
    "div": "sdiv",
    "rem": "srem",
}
_UNSIGNED = (torch.uint8, torch.bool)


def describe(nodes: Iterable[Expr], operands: Mapping[Expr, int]) -> tuple[str, dict[Expr, int]]:
    """Spell out what nodes compute, for a kernel's key. Return that and each node's number."""
    numbers: dict[Expr, int] = {}
    words = []
    for node in nodes:
        detail = node.value if node.op == "literal" else operands.get(node)
        words.append((node.op, node.dtype, detail, [numbers[each] for each in node.args]))
        numbers[node] = len(numbers)
    return repr(words), numbers


class Values:
    """Evaluates expressions on one vector of `lanes` elements, each node once. `read` serves loads and gathers."""

    def __init__(
        self,
        kernel: KernelBuilder,
        lanes: int,
        mask: ir.Value | None,
        read: Callable[["Values", Expr], ir.Value],
        known: Mapping[Expr, ir.Value],
    ) -> None:
        self.lanes, self.mask, self.known = lanes, mask, dict(known)
        self._kernel, self._build, self._read = kernel, kernel.build, read

    def __call__(self, node: Expr) -> ir.Value:
        if node not in self.known:
            self.known[node] = self._emit(node)
        return self.known[node]

    def named(self, value: ir.Value, dtype: torch.dtype) -> Expr:
        """Return an expression that stands for a value."""
        self.known[node := Expr("named", dtype)] = value
        return node

    def for_memory(self, node: Expr) -> ir.Value:
        value = self(node)
        return self._build.zext(value, ir.VectorType(BYTE, self.lanes)) if node.dtype == torch.bool else value

    def _emit(self, node: Expr) -> ir.Value:
        build, op, kind = self._build, node.op, ir.VectorType(register_type(node.dtype), self.lanes)
        if node.view:
            value = self._read(self, node)
            return build.icmp_unsigned("!=", value, value.type(None)) if node.dtype == torch.bool else value
        if op == "literal":
            return kind([_number(node)] * self.lanes)
        if op in IN_FLOAT32 and node.dtype == torch.float32:
            return self(IN_FLOAT32[op](node.args[0]))
        if op == "cast":
            return self._cast(node.args[0], node.dtype, kind)
        args, dtype = [self(each) for each in node.args], node.args[0].dtype
        if op == "bitcast":
            return build.bitcast(args[0], kind)
        if op == "where":
            return build.select(*args)
        if op == "checked":
            self._fail_unless(args[1])
            return args[0]
        if op in _COMPARISONS:
            if dtype.is_floating_point:
                return (build.fcmp_unordered if op == "!=" else build.fcmp_ordered)(op, *args)
            return (build.icmp_unsigned if dtype in _UNSIGNED else build.icmp_signed)(op, *args)
        if instruction := (_ON_FLOATS if dtype.is_floating_point else _ON_INTEGERS).get(op):
            return getattr(build, instruction)(*args)
        return self._kernel.call(f"llvm.{op}.{mangled(kind)}", kind, args)

    def _cast(self, source: Expr, dtype: torch.dtype, kind: ir.VectorType) -> ir.Value:
        if dtype == torch.bool:
            return self(source.ne(0))
        build, value, is_unsigned = self._build, self(source), source.dtype in _UNSIGNED
        if source.dtype.is_floating_point and dtype.is_floating_point:
            return (build.fpext if dtype == torch.float64 else build.fptrunc)(value, kind)
        if dtype.is_floating_point:
            return (build.uitofp if is_unsigned else build.sitofp)(value, kind)
        if source.dtype.is_floating_point:
            # Out of range, LLVM's conversion is undefined, and could pass an index check. x86 gives the lowest integer.
            limit = 2.0**63
            safe = build.select(self(abs(source) < limit), value, self(source.like(-limit)))
            value = build.fptosi(safe, ir.VectorType(ir.IntType(64), self.lanes))
        if value.type.element.width > kind.element.width:
            return build.trunc(value, kind)
        return (build.zext if is_unsigned else build.sext)(value, kind)

    def _fail_unless(self, holds: ir.Value) -> None:
        build, failed, word = self._build, self._kernel.failed, ir.IntType(self.lanes)
        fails = build.not_(holds) if self.mask is None else build.and_(build.not_(holds), self.mask)
        failed.set(build.or_(failed.get(), build.icmp_unsigned("!=", build.bitcast(fails, word), word(0))))


def _number(node: Expr) -> float:
    assert node.value is not None
    if node.dtype.is_floating_point:
        with np.errstate(over="ignore"):
            return float(np.float32(node.value) if node.dtype == torch.float32 else node.value)
    return int(bool(node.value)) if node.dtype == torch.bool else int(node.value)
