"""Compares what two runs of a step have asked of torch. A difference shows state that no guard has seen."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from pipeline.fused.capture.symbols import Varying
from pipeline.fused.ir.statements import flattened

Call = tuple[str, list[str | None]]  # A function's name and its numbers. None is a number that a tensor has given.


def call_of(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object] | None) -> Call:
    numbers = [each for each in flattened([args, list((kwargs or {}).values())]) if isinstance(each, int | float)]
    return getattr(function, "__name__", ""), list(map(_spelled, numbers))


def have_same_calls(trial: Sequence[Call], recording: Sequence[Call]) -> bool:
    return len(trial) == len(recording) and all(
        name == other_name and all(now in (None, then) for then, now in zip(numbers, others, strict=False))
        for (name, numbers), (other_name, others) in zip(trial, recording, strict=True)
    )


def _spelled(number: object) -> str | None:
    if not isinstance(number, Varying):
        return repr(float(number))  # type: ignore[arg-type]
    return None if isinstance(number.node.source, Tensor) else repr(float(number.node.value))
