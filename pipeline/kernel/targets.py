"""Finds the step of a list that `before`, `after` or `replace` names."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pipeline.kernel.chain import Step
from pipeline.kernel.declarations import name_of, parts_of
from pipeline.kernel.errors import WiringError

Relation = Literal["before", "after", "replace"]


class Target(NamedTuple):
    """A step, and where it lies."""

    step: Step
    position: int  # Among its container's parts, or in the list.
    container: Step | None  # The middleware that calls it, if it is not in the list itself.
    outermost: Step  # The step of the list that it is, or lies in.

    def slot(self, relation: Relation) -> slice:
        """Return the slice of its siblings that a new step takes the place of."""
        return slice(self.position + (relation == "after"), self.position + (relation != "before"))


def find_target(steps: Sequence[Step], wanted: str | Step) -> Target:
    """Find a step at any depth: by itself, by its name, or as "name#2" if several have that name."""
    everything = [
        target for position, step in enumerate(steps) for target in _within(Target(step, position, None, step))
    ]
    if isinstance(wanted, str):
        name, _, number = wanted.partition("#")
        found = [each for each in everything if name_of(each.step) == name and not _is_behind_its_decorator(each)]
    else:
        name, number, found = name_of(wanted), "", [each for each in everything if each.step is wanted]
    if len(found) > 1 and not number:
        raise WiringError(f"{len(found)} steps are named {name}. Say which, from '{name}#1' to '{name}#{len(found)}'.")
    if (target := {str(at): each for at, each in enumerate(found, 1)}.get(number or "1")) is None:
        near = difflib.get_close_matches(name, [name_of(each.step) for each in everything], n=1)
        guess = f" Did you mean {near[0]!r}?" if near and isinstance(wanted, str) else ""
        raise WiringError(f"There is no step {wanted!r}.{guess} The steps are: {', '.join(map(_outline, steps))}.")
    return target


def inner_names(step: Step) -> list[str]:
    """Describe each of the middleware that a step calls, with those that it calls in brackets."""
    parts = parts_of(step)
    return inner_names(parts[0]) if hasattr(step, "__wrapped__") and parts else [*map(_outline, parts)]


def _outline(step: Step) -> str:
    return f"{name_of(step)} ({', '.join(inner)})" if (inner := inner_names(step)) else name_of(step)


def _within(target: Target) -> Iterator[Target]:
    yield target
    for position, part in enumerate(parts_of(target.step)):
        yield from _within(Target(part, position, target.step, target.outermost))


def _is_behind_its_decorator(target: Target) -> bool:
    return hasattr(target.container, "__wrapped__") and name_of(target.container) == name_of(target.step)
