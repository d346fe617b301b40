"""Questions about a function's bytecode. Where a pattern is not recognised, each answer is the cautious one."""

import dis
import re
from functools import cache
from types import CodeType

_BY_NAME = frozenset({"getattr", "setattr", "hasattr", "delattr"})
_BY_ANY_NAME = frozenset({"vars", "__dict__", "attrgetter", "asdict", "astuple", "__getattribute__"})
_BY_SOURCE = frozenset({"eval", "exec", "globals"})
# The arguments `x.y, "name"`, and then one that does not belong to the name.
_LITERAL_NAME = re.compile(r"LOAD_(FAST|DEREF|GLOBAL)\w* (LOAD_ATTR )*LOAD_CONST (LOAD_CONST )?(PRE)?CALL")
_ENDS_OF_BLOCKS = ("RAISE", "RETURN", "POP_JUMP", "JUMP", "FOR_ITER")


@cache
def computes_names(code: CodeType) -> bool:
    """Tell whether the code may reach attributes whose names it does not contain."""
    if _BY_NAME.isdisjoint(code.co_names) or not _BY_ANY_NAME.isdisjoint(code.co_names):
        return not _BY_ANY_NAME.isdisjoint(code.co_names)
    steps = _instructions(code)
    uses = [at for at, each in enumerate(steps) if each.opcode in dis.hasname and each.argval in _BY_NAME]
    return not all(_LITERAL_NAME.match(" ".join(each.opname for each in steps[at + 1 : at + 12])) for at in uses)


@cache
def computes_code(code: CodeType) -> bool:
    if _BY_SOURCE.isdisjoint(code.co_names):
        return False
    return any(each.opname == "LOAD_GLOBAL" and each.argval in _BY_SOURCE for each in _instructions(code))


@cache
def raises_on_one_side(code: CodeType, offset: int) -> bool:
    """Tell whether the instruction at this offset is a branch, one side of which leads straight to a `raise`."""
    steps = _instructions(code)
    jump = next(each for each in steps if each.offset >= offset)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return False
    ends = [
        next((each for each in steps if each.offset >= start and each.opname.startswith(_ENDS_OF_BLOCKS)), jump)
        for start in (jump.offset + 1, jump.argval)
    ]
    return any(each.opname == "RAISE_VARARGS" for each in ends)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("TO_BOOL", "EXTENDED_ARG")]
