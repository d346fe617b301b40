"""Loops, variables and vector memory access for one LLVM function, `i64 kernel(ptr arguments)`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from llvmlite import ir

from pipeline.fused.codegen.cpu import Cpu

INDEX, INT32, BYTE, BIT, POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.IntType(1), ir.PointerType()
_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}


def memory_type(dtype: torch.dtype) -> ir.Type:
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def register_type(dtype: torch.dtype) -> ir.Type:
    return BIT if dtype == torch.bool else memory_type(dtype)


def mangled(kind: ir.Type) -> str:
    """Spell a type as the names of LLVM's intrinsics do."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return "p0" if kind == POINTER else str(kind.intrinsic_name)


class Variable:
    def __init__(self, build: ir.IRBuilder, value: ir.Value) -> None:
        self._build = build
        with build.goto_entry_block():
            self._slot = build.alloca(value.type)
        self.set(value)

    def get(self) -> ir.Value:
        return self._build.load(self._slot)

    def set(self, value: ir.Value) -> None:
        self._build.store(value, self._slot)


class KernelBuilder:
    """Builds a kernel, which returns 1 if `failed` was set, and else 0. A mask of None selects all lanes."""

    def __init__(self, name: str, cpu: Cpu) -> None:
        self.cpu, self._module, self._taken = cpu, ir.Module(), 0
        function = ir.Function(self._module, ir.FunctionType(INDEX, [POINTER]), name)
        function.attributes.add("nounwind")
        self.arguments, self.build = function.args[0], ir.IRBuilder(function.append_basic_block())
        self.build.branch(body := function.append_basic_block())
        self.build.position_at_end(body)
        self.failed = self.variable(BIT(0))

    def finish(self) -> str:
        self.build.ret(self.build.zext(self.failed.get(), INDEX))
        return str(self._module)

    def argument(self, kind: ir.Type = INDEX) -> ir.Value:
        """Read the next argument."""
        self._taken += 1
        return self.read(self.arguments, INDEX(self._taken - 1), kind)

    def variable(self, value: ir.Value) -> Variable:
        return Variable(self.build, value)

    @contextmanager
    def repeating(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        build = self.build
        body, after = build.append_basic_block(), build.append_basic_block()
        build.cbranch(condition(), body, after)
        build.position_at_end(body)
        yield
        build.cbranch(condition(), body, after)
        build.position_at_end(after)

    @contextmanager
    def counting(self, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        counter = self.variable(INDEX(0))
        with self.repeating(lambda: self.build.icmp_signed("<", counter.get(), stop)):
            yield (index := counter.get())
            counter.set(self.build.add(index, INDEX(step), flags=["nsw"]))

    def call(self, name: str, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(result, [each.type for each in args])
        return self.build.call(self._module.globals.get(name) or ir.Function(self._module, kind, name), args)

    def call_address(
        self, address: ir.Value, result: ir.Type, args: Sequence[ir.Value], kinds: Sequence[ir.Type]
    ) -> ir.Value:
        return self.build.call(self.build.inttoptr(address, ir.FunctionType(result, kinds).as_pointer()), args)

    def element(self, pointer: ir.Value, index: ir.Value, kind: ir.Type = BYTE) -> ir.Value:
        return self.build.gep(pointer, [index], source_etype=kind)

    def advanced(self, pointer: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return self.element(pointer, self.build.mul(index, stride))

    def read(self, pointer: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
        return self.build.load(self.element(pointer, index, kind), typ=kind)

    def smaller(self, one: ir.Value, other: ir.Value) -> ir.Value:
        return self.build.select(self.build.icmp_signed("<", one, other), one, other)

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        first = self.build.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, INT32(0))
        return self.shuffled(first, first, [0] * lanes)

    def shuffled(self, one: ir.Value, other: ir.Value, order: Sequence[int]) -> ir.Value:
        return self.build.shuffle_vector(one, other, ir.VectorType(INT32, len(order))(list(order)))

    def first_lanes(self, count: ir.Value, lanes: int) -> ir.Value:
        """Return the mask of the lanes below `count`."""
        limit = self.splat(self.build.trunc(self.smaller(count, INDEX(lanes)), INT32), lanes)
        return self.build.icmp_signed("<", ir.VectorType(INT32, lanes)(list(range(lanes))), limit)

    def load(self, pointer: ir.Value, kind: ir.VectorType, mask: ir.Value | None) -> ir.Value:
        if mask is None:
            return self.build.load(pointer, typ=kind, align=1)
        return self.call(f"llvm.masked.load.{mangled(kind)}.p0", kind, [pointer, INT32(1), mask, kind(None)])

    def store(self, value: ir.Value, pointer: ir.Value, mask: ir.Value | None) -> None:
        if mask is None:
            self.build.store(value, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.{mangled(value.type)}.p0", ir.VoidType(), [value, pointer, INT32(1), mask])

    def gather(self, pointer: ir.Value, offsets: ir.Value, kind: ir.VectorType, mask: ir.Value | None) -> ir.Value:
        """Load each lane from its own offset, in bytes."""
        pointers, mask = self._pointers(pointer, offsets), mask or ir.VectorType(BIT, kind.count)([1] * kind.count)
        name = f"llvm.masked.gather.{mangled(kind)}.{mangled(pointers.type)}"
        return self.call(name, kind, [pointers, INT32(1), mask, kind(None)])

    def scatter(self, value: ir.Value, pointer: ir.Value, offsets: ir.Value, mask: ir.Value | None) -> None:
        pointers, lanes = self._pointers(pointer, offsets), value.type.count
        name = f"llvm.masked.scatter.{mangled(value.type)}.{mangled(pointers.type)}"
        self.call(name, ir.VoidType(), [value, pointers, INT32(1), mask or ir.VectorType(BIT, lanes)([1] * lanes)])

    def _pointers(self, pointer: ir.Value, offsets: ir.Value) -> ir.Value:
        pointers = self.element(pointer, offsets)
        pointers.type = ir.VectorType(POINTER, offsets.type.count)  # llvmlite takes every result for one pointer.
        return pointers
