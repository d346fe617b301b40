"""`FusedFunction`, which runs a torch step as compiled code wherever that gives what torch would."""

import gc
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from pipeline.fused.arguments import Leaf, as_array, as_tensor, map_leaves, split
from pipeline.fused.bfloat16 import Bfloat16Products
from pipeline.fused.budget import Budget, BudgetState
from pipeline.fused.capture.recording import GradHomes, Recording
from pipeline.fused.capture.trial import Trial
from pipeline.fused.program import FAILED, Program, Variant

Signature = tuple[object, ...]
_MOST_VARIANTS, _MOST_SIGNATURES = 8, 512


class FusedFunction:
    """Calls a function of tensors with arrays. It gives back arrays, and numbers for tensors that have no dimensions.

    Args:
        function: The step. It takes and returns tensors and plain values, also in dicts, lists and tuples.
        varying: Names of attributes, globals and dict keys whose numbers will change. Others are found as they do.
        surroundings: A block to run in, except for compiled calls that draw no random numbers.
        limits_shapes: Whether shapes that are rare run eagerly, as suits a step that takes long to capture.
        bfloat16: Whether to compute large products in bfloat16.

    Attributes:
        reason: Why the last call ran eagerly, or None if it did not.
        calls: How many calls were compiled, under None, and how many ran eagerly for each reason.
        program: The last one that was compiled.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        varying: Iterable[str] = (),
        surroundings: Callable[[], AbstractContextManager[object]] = nullcontext,
        limits_shapes: bool = False,
        bfloat16: bool = False,
    ) -> None:
        self._function, self._varying, self._surroundings = function, set[object](varying), surroundings
        self._limits_shapes, self._bfloat16 = limits_shapes, bfloat16
        self.budget, self.calls = Budget(), defaultdict[str | None, int](int)
        self.reason: str | None = None
        self.program: Program | None = None
        self._variants: dict[Signature, list[Variant]] = {}
        self._latest_parts: list[object] | None = None
        self._latest_variants: list[Variant] = []
        self._captures, self._grad_homes = Counter[Signature](), GradHomes()
        self._lock = threading.RLock()  # A program has one set of buffers.

    def __call__(self, *args: object) -> Any:
        parts: list[object] = []
        leaves: list[Leaf] = []
        obstacle, budget = split(args, parts, leaves), self.budget
        with self._lock:
            if budget.debt:
                obstacle = budget.pay() or obstacle
            if obstacle:
                return self._eagerly(args, obstacle)
            if parts != self._latest_parts:  # Comparing is quicker than hashing.
                self._latest_parts, self._latest_variants = parts, self._variants.get(tuple(parts), [])
            for variant in (variants := self._latest_variants):
                if variant.holds(leaves):
                    if variant is not variants[0]:
                        variants.sort(key=lambda each: each is not variant)
                    return self._run(variant, args, leaves)
            self._latest_parts = None
            return self._capture(tuple(parts), args, leaves)

    def is_settled(self) -> bool:
        """Tell whether a call like the last would take the same path, since nothing that it read has changed."""
        variants = (each for listed in self._variants.values() for each in listed if each.reason == self.reason)
        return bool(self.budget.pause) or any(not each.guards.are_broken() for each in variants)

    def load_budget(self, state: BudgetState | None) -> None:
        """Decide from now on as the function did whose budget had this state."""
        self.budget.load_state_dict(state)
        if self._limits_shapes:
            self._variants, self._latest_parts = {}, None

    def _run(self, variant: Variant, args: Sequence[object], leaves: Sequence[Leaf]) -> object:
        if type(variant) is not Program:
            return self._eagerly(args, variant.reason)
        if variant.is_random:
            with self._surroundings():
                result = variant(leaves)
        else:
            result = variant(leaves)
        if result is FAILED:
            return self._eagerly(args, "an index or an assertion was wrong")
        self.reason = None
        self.calls[None] += 1
        return result

    def _eagerly(self, args: Sequence[object], reason: str | None) -> object:
        self._note(reason)
        with self._surroundings(), self._precision():
            return map_leaves(as_array, self._function(*map_leaves(as_tensor, args)))

    def _capture(self, signature: Signature, args: Sequence[object], leaves: Sequence[Leaf]) -> object:
        if self._limits_shapes and not self.budget.admits(zlib.crc32(repr(signature).encode())):
            return self._eagerly(args, "the shapes of its inputs keep changing")
        variants = self._variants.setdefault(signature, [])
        cause = self._learn_from_miss(variants)
        with self._surroundings(), _without_gc():
            trial = Trial(self._function)
            with self._precision():
                result = trial.run(map_leaves(as_tensor, args))
            variant = Variant(trial.guards, (), trial.problem) if trial.problem else self._compiled(trial, args)
        variants[:] = [variant, *variants[: _MOST_VARIANTS - 1]]
        if len(self._variants) > _MOST_SIGNATURES:
            del self._variants[next(iter(self._variants))]
        if cause:
            self.budget.charge(self._captures[signature], variant.reason or cause)
            self._captures[signature] += 1
        if not trial.problem:
            return self._run(variant, args, leaves)
        self._note(trial.problem)
        return map_leaves(as_array, result)

    def _compiled(self, trial: Trial, args: Sequence[object]) -> Variant:
        trial.undo()
        trial.guards.let_vary(self._varying)
        recording = Recording(self._function, args, trial, self._grad_homes, uses_symbols=True)
        if recording.has_diverged:
            recording = Recording(self._function, args, trial, self._grad_homes, uses_symbols=False)
        if recording.problem:
            return Variant(trial.guards, recording.conditions, recording.problem)
        self.program = Program(trial.guards, recording, bfloat16=self._bfloat16)
        return self.program

    def _learn_from_miss(self, variants: list[Variant]) -> str | None:
        """Let the numbers that have changed vary from now on. If that is not all, return what else has changed."""
        if not variants:
            return None
        guards = variants[0].guards
        changed = guards.changed_entries()
        new = {each.key for each in changed if each.can_vary} - self._varying
        self._varying |= new
        others = [*(each.label for each in changed if not each.can_vary), *guards.other_changes()]
        if new and not others:
            del variants[0]
            return None
        return f"{others[0]} keeps changing" if others else "it needs the plain value of a number that keeps changing"

    def _precision(self) -> AbstractContextManager[object]:
        return Bfloat16Products() if self._bfloat16 else nullcontext()

    def _note(self, reason: str | None) -> None:
        self.reason = reason
        self.calls[reason] += 1


@contextmanager
def _without_gc() -> Iterator[None]:
    """Keep the finalisers of unrelated objects from being taken for a part of the step."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
