"""Waits on pipes, and passes open files through sockets. All of it needs `CAN_PASS_DESCRIPTORS`."""

import os
import select
import socket
from typing import Protocol

POLL_INPUT: int = getattr(select, "POLLIN", 1)


class Poller(Protocol):
    """The part of `select.poll` that waits for input."""

    def register(self, descriptor: int, events: int, /) -> None: ...

    def unregister(self, descriptor: int, /) -> None: ...

    def poll(self, milliseconds: float, /) -> list[tuple[int, int]]: ...


class _SelectPoller:
    def __init__(self) -> None:
        self._descriptors: set[int] = set()

    def register(self, descriptor: int, events: int, /) -> None:
        self._descriptors.add(descriptor)

    def unregister(self, descriptor: int, /) -> None:
        self._descriptors.remove(descriptor)

    def poll(self, milliseconds: float, /) -> list[tuple[int, int]]:
        return [(each, POLL_INPUT) for each in select.select(self._descriptors, [], [], milliseconds / 1000)[0]]


def new_poller() -> Poller:
    """Return `select.poll()`, or a stand-in for the builds of Python on macOS that lack it.

    The `selectors` module would do, but adds to the cost of every env step.
    """
    poller: Poller = select.poll() if hasattr(select, "poll") else _SelectPoller()
    return poller


def set_nonblocking(pipe: int) -> None:
    os.set_blocking(pipe, False)


def send_with_file(sender: socket.socket, content: bytes, descriptor: int) -> None:
    """Send a few bytes, and with them an open file."""
    sender.sendall(content[socket.send_fds(sender, [content], [descriptor]) :])


def receive_with_file(receiver: socket.socket, most_bytes: int) -> tuple[bytes, int | None]:
    """Receive some bytes, and the descriptor of the file that was sent with them, if one was."""
    content, descriptors, _, _ = socket.recv_fds(receiver, most_bytes, 1)
    return content, descriptors[0] if descriptors else None
