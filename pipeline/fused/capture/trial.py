"""The first run of a step, which finds out what it reads, and whether it does anything but compute with tensors."""

import gc
import pickle
import random
import signal
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from pipeline.fused.capture import watches
from pipeline.fused.capture.calls import Call, call_of
from pipeline.fused.capture.frames import COMPILER, is_library, module_of, place
from pipeline.fused.capture.journal import Journal, Kwargs, identity, tensors_in, unobserved
from pipeline.fused.capture.reads import Reads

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
_GOING_BACKWARD = ("backward", "grad", "requires_grad_")
_AUTOGRAD_FIELDS = [getattr(torch._C.TensorBase, name) for name in ("requires_grad", "grad_fn", "is_leaf")]
GRADIENT = "a .grad"
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Trial(TorchFunctionMode):
    """Runs a step once, for real.

    Attributes:
        problem: What the step does that compiled code could not repeat. Then this run stands, and is not undone.
        tensors: Those that existed before, and that the step has used.
        grads: The `.grad` that each had before.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self._function, self.reads, self._journal = function, Reads(function), Journal()
        self.guards = self.reads.guards
        self.problem: str | None = None
        self.tensors, self.grads = dict[int, Tensor](), dict[int, Tensor | None]()
        self._trainable = dict[int, bool]()
        self._grad_use = dict[int, str]()  # The first thing done with each `.grad`: `__get__` or `__set__`.
        self.calls: list[Call] = []
        self._minds_gradients = False
        self._entered = set[CodeType]()
        self._handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()}
        self._interruption: FrameType | None = None

    def run(self, args: Sequence[object]) -> object:
        guards = self.guards
        guards.add_probe(_global_generators, label="the generator of NumPy or random, by drawing from it", briefly=True)
        guards.add_probe(torch.get_default_dtype, label="torch's default dtype")
        guards.add_probe(torch._C._is_any_autocast_enabled, label="autocast")
        with self._journal, self, _profiled(self._on_event):
            result = self._function(*args)
        changed = [*(each.label for each in guards.changed_entries()), *guards.other_changes(with_brief=True)]
        changed += [
            "a requires_grad" for key, each in self.tensors.items() if each.requires_grad != self._trainable[key]
        ]
        self.problem = self.problem or self.reads.problem or (f"it changes {changed[0]}" if changed else None)
        if self._minds_gradients:
            self._guard_autograd()
        return result

    def assigned_grads(self) -> list[Tensor]:
        """List the tensors whose `.grad` the step has assigned."""
        return [
            self.tensors[key]
            for key, before in self.grads.items()
            if self.tensors[key].grad is not before or self._grad_use.get(key) == "__set__"
        ]

    def guard_grads(self, changed: Sequence[Tensor], used: Container[StorageWeakRef]) -> None:
        """Guard each earlier `.grad`, as far as the step depends on it."""
        assigned = set(map(id, changed))
        for key, before in self.grads.items():
            if before is not None and any(identity(each) in used for each in tensors_in(before)):
                self.guards.add_probe(getattr, self.tensors[key], "grad", label=GRADIENT)
                self.guards.add_probe(before.data_ptr, label=GRADIENT)
            elif self._grad_use.get(key, "__get__" if key in assigned else None) == "__get__":
                self.guards.add_probe(_lacks_grad, self.tensors[key], label=GRADIENT)

    def undo(self, *journals: Journal) -> None:
        for journal in journals or [self._journal]:
            journal.undo()
        for key, grad in self.grads.items():
            self.tensors[key].grad = grad
        # Unless the step was cut short by an error, it has put these back itself.
        for key, tensor in self.tensors.items():
            if tensor.requires_grad != self._trainable[key]:
                tensor.requires_grad_(self._trainable[key])

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Kwargs | None = None
    ) -> object:
        with unobserved():
            self._watch(func, args, kwargs)
        return func(*args, **(kwargs or {}))

    def _watch(self, func: Callable[..., object], args: Sequence[Any], kwargs: Kwargs | None) -> None:
        name = getattr(func, "__name__", "")
        self.calls.append(call_of(func, args, kwargs))
        given = tensors_in([args, list((kwargs or {}).values())])
        for tensor in given:
            if id(tensor) not in self.tensors and id(tensor) in self.reads.tensors:
                self._guard(tensor)
        if getattr(func, "__self__", None) is torch._C.TensorBase.grad and id(args[0]) in self.grads:
            # A backward pass that has made a gradient would have added to one that was there.
            has_accumulated = args[0].grad is not self.grads[id(args[0])]
            self._grad_use.setdefault(id(args[0]), "__get__" if has_accumulated else name)
        self._minds_gradients |= name in _GOING_BACKWARD or getattr(func, "__self__", None) in _AUTOGRAD_FIELDS
        if name in _ESCAPES or _reads_numbers(name, [*args, *(kwargs or {}).values()]):
            self._refuse(f"it takes a tensor's numbers out with {name}")

    def _guard(self, tensor: Tensor) -> None:
        self.tensors[id(tensor)], self._trainable[id(tensor)] = tensor, tensor.requires_grad
        if tensor.layout != torch.strided or tensor.is_nested:
            return
        label, watched = "the memory of a tensor", watches.of_tensor(tensor)
        self.guards.add_probe(_layout_of, tensor, label=label, by_value=True, watched=watched)
        if tensor.grad_fn is not None:
            self._refuse("it uses a tensor that is part of an earlier autograd graph")
        else:
            self.grads[id(tensor)] = tensor.grad
            self.reads.reach([getattr(tensor, name) for name in _HOOKS], "a hook on a gradient")

    def _guard_autograd(self) -> None:
        # Registering any hook anywhere counts this class's handles on.
        handles = watches.of_dict(gc.get_referents(vars(RemovableHandle))[0])
        self.guards.add_probe(torch.is_anomaly_enabled, label="anomaly detection")
        for key, tensor in self.tensors.items():
            self.guards.add_probe(
                getattr, tensor, "requires_grad", label="a requires_grad", watched=watches.of_requires_grad(tensor)
            )
            for name in _HOOKS if self._trainable[key] else ():
                self.guards.add_probe(getattr, tensor, name, label="a hook on a gradient", watched=handles)

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._interruption is not None:  # Imports and signal handlers are no part of the step.
            if event == "return" and frame is self._interruption:
                self._interruption = None
        elif event == "call":
            module = module_of(frame)
            if "importlib" in module or frame.f_code in self._handlers:
                self._interruption = frame
                return
            if frame.f_code not in self._entered:
                self._entered.add(frame.f_code)
                self.reads.enter(frame)
            if frame.f_back and _is_impure(module) and not is_library(module_of(frame.f_back)):
                self._refuse(f"it calls {module}.{frame.f_code.co_name}", frame)
        elif event == "c_call" and not (module := module_of(frame)).startswith(COMPILER):
            owner, name = getattr(callee, "__self__", None), callee.__name__
            if isinstance(owner, torch.Generator):
                self._refuse(f"it calls {name} of a torch generator", frame)
            elif isinstance(owner, Tensor) and name in _ESCAPES:
                self._refuse(f"it takes a tensor's numbers out with {name}", frame)
            elif not is_library(module):
                home = owner.__name__ if isinstance(owner, ModuleType) else _class_of(owner).__module__
                if _is_impure(home) or callee in _IMPURE_BUILT_INS:
                    self._refuse(f"it calls {name}", frame)

    def _refuse(self, problem: str, frame: FrameType | None = None) -> None:
        self.problem = self.problem or problem + place(frame)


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


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.untyped_storage(), tensor.shape, tensor.stride(), tensor.dtype


def _lacks_grad(tensor: Tensor) -> bool:
    return tensor.grad is None


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def _profiled(on_event: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        getattr(before, "enable", lambda: sys.setprofile(before))()  # cProfile's object is no function.
