"""Names the calls that compiled code could not repeat: those that reach the outside, or read a tensor's numbers."""

import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FrameType, ModuleType

import torch
from torch import Tensor

from pipeline.fused.capture.frames import COMPILER, is_library, module_of
from pipeline.fused.capture.journal import tensors_in

# The parts of the standard library whose functions depend on their arguments alone.
_PURE_MODULES = frozenset(
    {"abc", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextlib", "copy", "dataclasses"}
    | {"enum", "fractions", "functools", "heapq", "itertools", "math", "numbers", "operator", "re", "statistics"}
    | {"string", "types", "typing", "warnings", "weakref"}
)
_IMPURE_BUILT_INS = (print, input, open, breakpoint)
# These hand out a tensor's numbers without an op.
_ESCAPES = frozenset(
    {"numpy", "tolist", "__array__", "__dlpack__", "untyped_storage", "storage", "apply_", "map_", "ctc_loss"}
    | {"__float__", "__int__", "__index__", "_pack_padded_sequence", "_pad_packed_sequence"}
)
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")


def of_python_call(frame: FrameType) -> str | None:
    if frame.f_back and _is_impure(module := module_of(frame)) and not is_library(module_of(frame.f_back)):
        return f"it calls {module}.{frame.f_code.co_name}"
    return None


def of_c_call(caller: FrameType, callee: BuiltinFunctionType) -> str | None:
    if (module := module_of(caller)).startswith(COMPILER):
        return None
    owner, name = getattr(callee, "__self__", None), callee.__name__
    if isinstance(owner, torch.Generator):
        return f"it calls {name} of a torch generator"
    if isinstance(owner, Tensor):  # A backward pass hides these from `of_torch_call`.
        return of_torch_call(name, ()) if name in _ESCAPES else None
    if is_library(module):
        return None
    home = owner.__name__ if isinstance(owner, ModuleType) else _class_of(owner).__module__
    return f"it calls {name}" if _is_impure(home) or callee in _IMPURE_BUILT_INS else None


def of_torch_call(name: str, args: Sequence[object]) -> str | None:
    return f"it takes a tensor's numbers out with {name}" if name in _ESCAPES or _reads_numbers(name, args) else None


def _reads_numbers(name: str, args: Sequence[object]) -> bool:
    """Tell whether a call has tensors in a place where torch takes them for plain numbers."""
    if name in ("__getitem__", "__setitem__"):
        args = args[1] if isinstance(args[1], tuple) else args[1:2]
    elif name not in _FROM_LISTS:
        return name == "tensor_split" and len(tensors_in(args)) > 1
    return any(tensors_in(each) for each in args if isinstance(each, list | tuple))


def _class_of(owner: object) -> type:
    return owner if isinstance(owner, type) else type(owner)


def _is_impure(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package.lstrip("_") not in _PURE_MODULES
