"""Keeps a run going when its output has nowhere to go: a closed pipe or terminal, or a log on a full disk."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def tolerate_lost_output() -> Iterator[None]:
    """In this block, a write to the process's stdout or stderr that fails is dropped, whoever makes it."""
    with ExitStack() as stack:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream is None:  # It was closed from the start, and the next file to be opened would take its number.
                stack.enter_context(open(os.devnull, "wb"))
            elif "write" not in vars(stream):
                stack.callback(_Guard(stream).remove)
        yield


class _Guard:
    """Replaces two methods of the stream itself, because log handlers and progress bars hold on to the stream."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream, self._write, self._flush = stream, stream.write, stream.flush
        self._has_failed = False
        vars(stream).update(write=self.write, flush=self.flush)

    def write(self, text: str) -> int:
        try:
            self._write(text)
        except UnicodeEncodeError:
            self.write(text.encode("ascii", "backslashreplace").decode())
        except OSError:
            self._has_failed = True
        return len(text)

    def flush(self) -> None:
        try:
            self._flush()
        except OSError:
            self._has_failed = True

    def remove(self) -> None:
        del self._stream.write, self._stream.flush
        if self._stream.closed:
            return
        self.flush()
        if self._has_failed:  # Or Python's own flush at exit would fail, and change the exit code.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
