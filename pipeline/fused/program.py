"""One variant of a step: when it holds, and how to run it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import call
from typing import Any

from pipeline.fused.arguments import Leaf
from pipeline.fused.capture.guards import Guards
from pipeline.fused.capture.recording import Recording
from pipeline.fused.capture.symbols import Evaluate, Symbol
from pipeline.fused.executable import Executable
from pipeline.fused.ir.statements import flattened
from pipeline.fused.ir.views import View

FAILED = object()  # What a program returns if a check has failed. It has then changed nothing.


class Variant:
    """What was found out about a step, which is true while the guards and the conditions hold.

    Unless it is a `Program`, the step runs eagerly, for this `reason`.
    """

    def __init__(self, guards: Guards, conditions: Sequence[tuple[Evaluate, object]], reason: str | None) -> None:
        self.guards, self.reason = guards, reason
        self._are_broken, self._conditions = guards.are_broken, conditions

    def holds(self, leaves: Sequence[Leaf]) -> bool:
        if self._are_broken():
            return False
        for evaluate, expected in self._conditions:  # noqa: SIM110, since a generator would double the cost.
            if evaluate(leaves) != expected:
                return False
        return True


class Program(Variant):
    def __init__(self, guards: Guards, recording: Recording, *, bfloat16: bool) -> None:
        super().__init__(guards, recording.conditions, None)
        returned = _views_in(recording.outputs)
        self.executable = Executable(recording.statements, [view.buffer for view in returned], bfloat16=bfloat16)
        self._run, self._grads, self.is_random = self.executable.run, recording.grads, self.executable.is_random
        # What no statement reads has got no place.
        self._inputs = [
            (at, view.tensor().numpy()) for at, view in recording.inputs.items() if view.buffer.storage is not None
        ]
        self._feeds: list[tuple[Any, Any]] = [
            (view.tensor().numpy().fill, symbol.source)
            for symbol, view in recording.feeds.items()
            if view.buffer.storage is not None
        ]
        self._leaves: list[Leaf] = []
        self._outputs = _reader(recording.outputs, self._leaves)

    def __call__(self, leaves: Sequence[Leaf]) -> object:
        for at, place in self._inputs:
            place[...] = leaves[at]
        for fill, evaluate in self._feeds:
            fill(evaluate(leaves))
        if self._run():
            self.executable.undo()
            return FAILED
        for parameter, grad in self._grads:
            if parameter.grad is not grad:
                parameter.grad = grad
        self._leaves[:] = leaves
        return self._outputs()


def _views_in(tree: object) -> list[View]:
    if isinstance(tree, dict):
        return _views_in(list(tree.values()))
    leaves = flattened(tree)
    return [
        view
        for each in leaves
        for view in ([each] if isinstance(each, View) else _views_in(each) if isinstance(each, dict) else ())
    ]


def _reader(tree: object, leaves: Sequence[Leaf]) -> Callable[[], object]:
    """Return a function that copies the results out, in the form in which the step returned them."""
    if isinstance(tree, View):
        array = tree.tensor().numpy()
        return array.copy if array.ndim else array.item
    if isinstance(tree, dict):
        names, readers = list(tree), [_reader(each, leaves) for each in tree.values()]
        return lambda: dict(zip(names, map(call, readers)))  # noqa: B905
    if isinstance(tree, list | tuple):
        kind, readers = type(tree), [_reader(each, leaves) for each in tree]
        return lambda: kind(map(call, readers))
    return partial(tree.source, leaves) if isinstance(tree, Symbol) and callable(tree.source) else repeat(tree).__next__
