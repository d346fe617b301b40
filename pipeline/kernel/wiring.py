"""What middleware say they read and write, and the check that a list of them fits together."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pipeline.kernel.chain import Step
from pipeline.kernel.context import Context
from pipeline.kernel.errors import WiringError
from pipeline.kernel.router import Role

T = TypeVar("T")


@dataclass(frozen=True)
class Declaration:
    role: Role | None
    reads: tuple[tuple[str, ...], ...]  # Any one field of each group will do.
    writes: tuple[str, ...]
    fills: tuple[Sized, ...]
    draws: tuple[Sized, ...]
    hint: str


def declare(
    *,
    role: Role | None = None,
    reads: Sequence[str | tuple[str, ...]] = (),
    writes: Sequence[str] = (),
    fills: Sequence[Sized] = (),
    draws: Sequence[Sized] = (),
    hint: str = "",
) -> Callable[[T], T]:
    """Declare a middleware function, class or instance, so that its wiring can be checked.

    `reads` and `writes` name context fields; a tuple in `reads` means any one of them. `fills` and
    `draws` list containers outside the context, such as replay buffers. `hint` is the fix to print
    when nothing provides an input.
    """
    if isinstance(reads, str) or isinstance(writes, str):
        raise TypeError('reads and writes are lists of field names, such as reads=["trajectories"].')
    declaration = Declaration(
        None if role is None else Role(role),
        tuple((read,) if isinstance(read, str) else tuple(read) for read in reads),
        tuple(writes),
        tuple(fills),
        tuple(draws),
        hint,
    )

    def attach(middleware: T) -> T:
        if inspect.ismethod(middleware):  # It takes no attributes.
            middleware = functools.update_wrapper(functools.partial(middleware), middleware)  # type: ignore[assignment]
            del middleware.__wrapped__  # type: ignore[attr-defined]
        middleware.declaration = declaration  # type: ignore[attr-defined]
        return middleware

    return attach


class Middleware:
    """Base of the stock middleware. Gives instances the `__name__` that wrappers expect."""

    @property
    def __name__(self) -> str:
        return str(type(self).__name__)


def name_of(middleware: Step) -> str:
    return getattr(middleware, "__name__", type(middleware).__name__)


def walk(middleware: Step) -> Iterator[Step]:
    """The `parts` that a middleware runs, at any depth and in order, and then itself."""
    for part in _parts_of(middleware):
        yield from walk(part)
    yield middleware


def _parts_of(middleware: Step) -> Sequence[Step]:
    if callable(decorated := getattr(middleware, "__wrapped__", None)):
        return (decorated,)
    parts = getattr(middleware, "parts", ())
    # A user's class may have an attribute of this name that means something else.
    return parts if isinstance(parts, list | tuple) and all(map(callable, parts)) else ()


class _Node(NamedTuple):
    number: int
    name: str
    declaration: Declaration | None
    has_second_half: bool

    def __str__(self) -> str:
        return f"{self.name} (step {self.number})"

    def writes_any(self, fields: tuple[str, ...]) -> bool:
        return self.declaration is not None and any(field in self.declaration.writes for field in fields)


def _nodes(number: int, step: Step) -> Iterator[_Node]:
    step_is_declared = isinstance(getattr(step, "declaration", None), Declaration)
    for part in walk(step):
        declaration = getattr(part, "declaration", None)
        if not isinstance(declaration, Declaration):
            if _parts_of(part):
                continue  # A plain container does only what its parts do.
            declaration = None
        second_half = any(map(inspect.isgeneratorfunction, (part, type(part).__call__)))
        yield _Node(number, name_of(step if step_is_declared else part), declaration, second_half)


def role_of(step: Step) -> Role | None:
    """Its own, or else the one that all its parts have. None if there is no such role."""
    declaration = getattr(step, "declaration", None)
    if isinstance(declaration, Declaration) and declaration.role is not None:
        return declaration.role
    roles = {role_of(part) for part in _parts_of(step)}
    return roles.pop() if len(roles) == 1 else None


def check_roles(steps: Sequence[Step]) -> None:
    for number, step in enumerate(steps, 1):
        if role_of(step) is None:
            is_mixed = len({role_of(part) for part in _parts_of(step)} - {None}) > 1
            fix = (
                "Its parts have different roles: pass them to task.use one by one."
                if is_mixed
                else ("Declare one, as in @declare(role=Role.LEARNER); Role.ALL runs it on every node.")
            )
            raise WiringError(f"{name_of(step)} (step {number}) has no role, so it could run on several nodes.\n{fix}")


def check_wiring(steps: Sequence[Step], ctx: Context, *, ordered: bool = True) -> None:
    """Raise `WiringError` if a declared input can't be there when it is needed.

    An undeclared middleware may write anything, so no alarm is raised that it could make false.
    """
    nodes = [node for number, step in enumerate(steps, 1) for node in _nodes(number, step)]
    for position, node in enumerate(nodes):
        if node.declaration is None:
            continue
        # A generator may do its reading after the `yield`, when every step has had its turn.
        visible = position if ordered and not node.has_second_half else len(nodes)
        earlier = [other for other in nodes[:visible] if other is not node]
        for fields in node.declaration.reads:
            _check_read(node, node.declaration.hint, fields, earlier, nodes[visible + 1 :], ctx)
        for container in node.declaration.draws:
            _check_draw(node, node.declaration.hint, container, nodes)


def _check_read(
    node: _Node, hint: str, fields: tuple[str, ...], earlier: list[_Node], later: list[_Node], ctx: Context
) -> None:
    if any(field in ctx.kept for field in fields):
        return
    if any(other.declaration is None or other.writes_any(fields) for other in earlier):
        return
    wanted = " or ".join(f"ctx.{field}" for field in fields)
    problem = f"{node} reads {wanted}, but nothing before it writes that field."
    for other in later:
        if other.writes_any(fields):
            raise WiringError(f"{problem}\n{other} writes it: move {other.name} before {node.name}.")
    if any(getattr(ctx, field, None) is not None for field in fields):
        return
    if not any(hasattr(ctx, field) for field in fields):
        written = [field for other in earlier if other.declaration for field in other.declaration.writes]
        near = difflib.get_close_matches(fields[0], [*vars(ctx), *written], n=1, cutoff=0.8)
        if near:
            hint = f"Did you mean ctx.{near[0]}?"
        elif type(ctx) is Context:
            hint = "The task has a bare Context: start it with task.start(ctx=OnlineRLContext())."
    raise WiringError(f"{problem}\n{hint or f'Add a middleware that writes it before {node.name}.'}")


def _check_draw(node: _Node, hint: str, container: Sized, nodes: list[_Node]) -> None:
    if len(container) > 0:
        return
    for other in nodes:
        if other.declaration is None or any(filled is container for filled in other.declaration.fills):
            return
    raise WiringError(
        f"{node} draws from a {type(container).__name__} that is empty, and no step fills that one.\n"
        f"{hint or 'Add a middleware that fills it.'}"
    )


class StepSummary(NamedTuple):
    name: str
    role: str
    reads: list[str]
    writes: list[str]


def summarize(step: Step) -> StepSummary:
    """A step's role, what it needs from other steps, and what it offers them."""
    declarations = [node.declaration for node in _nodes(0, step) if node.declaration is not None]
    reads: list[str] = []
    writes: list[str] = []
    for declaration in declarations:
        reads += [" or ".join(fields) for fields in declaration.reads if not set(fields) & set(writes)]
        reads += [type(container).__name__ for container in declaration.draws]
        writes += [*declaration.writes, *(type(container).__name__ for container in declaration.fills)]
    roles = sorted({declaration.role.value for declaration in declarations if declaration.role})
    return StepSummary(
        name_of(step), ", ".join(roles) or "undeclared", [*dict.fromkeys(reads)], [*dict.fromkeys(writes)]
    )
