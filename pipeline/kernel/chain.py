"""Onion order: first halves run in order, second halves in reverse, and errors travel outward."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from types import GeneratorType, MethodType
from typing import Any

Step = Callable[[Any], object]  # A middleware. Each takes the kind of context that it was written for.
Stack = list[Generator[object, None, object]]


class EndIteration(BaseException):
    """Raised by a middleware to skip the first halves after it. The second halves and the hooks run as usual."""


def direct(step: Step) -> Step:
    """Return an object's bound `__call__`, which takes half as long to call as the object does."""
    method = getattr(step, "__call__", None)  # noqa: B004
    return method if type(method) is MethodType else step


def advance(steps: Sequence[Step], ctx: object, stack: Stack) -> None:
    """Run each step's first half, and leave the generators that wait at a `yield` on `stack`."""
    for step in steps:
        result = step(ctx)
        if type(result) is GeneratorType:
            for _ in result:
                stack.append(result)
                break


def advance_together(pool: Executor, steps: Sequence[Step], ctx: object, stack: Stack) -> None:
    """Run the first halves on threads. Wait for every step, and then raise the first error in list order."""
    stacks: list[Stack] = [[] for _ in steps]
    futures = [
        pool.submit(contextvars.copy_context().run, advance, [step], ctx, own)
        for step, own in zip(steps, stacks, strict=True)
    ]
    wait(futures)
    for own in stacks:
        stack.extend(own)
    for future in futures:
        future.result()


def unwind(stack: Stack, error: BaseException | None = None) -> None:
    """Run the second halves, newest first. Each sees `error` at its `yield` until one handles it."""
    while stack:
        generator = stack.pop()
        try:
            if error is None:
                next(generator, None)
            else:
                with suppress(StopIteration):
                    generator.throw(error)
                error = None
            generator.close()
        except BaseException as raised:
            error = raised
    if error is not None:
        raise error


def run_through(steps: Sequence[Step], ctx: object) -> None:
    """Run both halves of `steps` now."""
    stack: Stack = []
    try:
        advance(steps, ctx, stack)
    except BaseException as error:
        unwind(stack, error)
    else:
        if stack:
            unwind(stack)


def spliced(steps: Sequence[Step], slot: slice, step: Step) -> tuple[Step, ...]:
    """Return these steps with one in place of a slice of them, which may be empty."""
    return (*steps[: slot.start], step, *steps[slot.stop :])


class Serial:
    """Several middleware as one."""

    __name__ = "serial"

    def __init__(self, parts: Sequence[Step]) -> None:
        self.parts = tuple(parts)

    def __call__(self, ctx: object) -> Iterator[None]:
        stack: Stack = []
        try:
            self._advance(ctx, stack)
            yield
        except BaseException as error:
            self._unwind(stack, error)
        else:
            self._unwind(stack, None)

    def splice(self, slot: slice, step: Step) -> None:
        self.parts = spliced(self.parts, slot, step)

    def _advance(self, ctx: object, stack: Stack) -> None:
        advance(self.parts, ctx, stack)

    def _unwind(self, stack: Stack, error: BaseException | None) -> None:
        unwind(stack, error)


class Parallel(Serial):
    """Several middleware as one, with a thread for each first half."""

    __name__ = "parallel"
    _pool: ThreadPoolExecutor | None = None

    def _advance(self, ctx: object, stack: Stack) -> None:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(max(1, len(self.parts)), "rlpipe-parallel")
        advance_together(self._pool, self.parts, ctx, stack)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


class Locked(Serial):
    """A middleware that holds a lock during each of its halves, but not between them."""

    __name__ = "locked"

    def __init__(self, step: Step, lock: AbstractContextManager[object]) -> None:
        super().__init__([step])
        self._lock = lock

    def _advance(self, ctx: object, stack: Stack) -> None:
        with self._lock:
            advance(self.parts, ctx, stack)

    def _unwind(self, stack: Stack, error: BaseException | None) -> None:
        with self._lock:
            unwind(stack, error)


class Nested:
    """A middleware to call from another. The call returns a function that runs its second half;
    if that goes uncalled, the second half runs from `stack` at the end of the iteration."""

    __name__ = "wrap"

    def __init__(self, step: Step, stack: Stack) -> None:
        self.parts = (step,)
        self._stack = stack

    def __call__(self, ctx: object) -> Callable[[], None]:
        own: Stack = []
        advance(self.parts, ctx, own)
        self._stack.extend(own)

        def backward() -> None:
            if own and own[0] in self._stack:
                self._stack.remove(own[0])
                unwind(own)

        return backward
