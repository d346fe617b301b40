"""Messages between a manager and a worker process."""

import os
import pickle
import select
import struct
from typing import Any

import cloudpickle

_HEADER = struct.Struct("<Q")
_CHUNK = 1 << 16

# Two messages are no pickles, because they are sent in nearly every lockstep step.
STEP_ALL = b"S"  # Step all your envs, with the actions in shared memory.
PLAIN = b"P"  # No episode ended and nothing failed. The infos follow, pickled; the rest is in shared memory.


class Channel:
    """Pickles over two pipes. `multiprocessing.Connection` does the same at several times the cost a message."""

    def __init__(self, read_from: int, write_to: int) -> None:
        self.read_from, self._write_to = read_from, write_to
        self._poller = select.poll()
        self._poller.register(read_from, select.POLLIN)
        self._received, self.unsent = bytearray(), bytearray()

    def send(self, payload: bytes) -> None:
        """If the pipe does not block and is full, the rest waits in `unsent` for a later `flush`."""
        self.unsent += _HEADER.pack(len(payload)) + payload
        self.flush()

    def flush(self) -> bool:
        """Whether anything went out."""
        before = len(self.unsent)
        try:
            while self.unsent:
                del self.unsent[: os.write(self._write_to, self.unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # The peer is gone, which the next receive reports.
            self.unsent.clear()
        return len(self.unsent) < before

    def receive(self) -> list[bytes]:
        """Block for one read, and return the messages that are now whole. Raises EOFError if the peer is gone."""
        chunk = os.read(self.read_from, _CHUNK)
        if not chunk:
            raise EOFError
        pending, messages = self._received, []
        if not pending and len(chunk) >= _HEADER.size and len(chunk) == _HEADER.size + _HEADER.unpack_from(chunk)[0]:
            return [chunk[_HEADER.size :]]
        pending += chunk
        while len(pending) >= _HEADER.size and len(pending) >= (end := _HEADER.size + _HEADER.unpack_from(pending)[0]):
            messages.append(bytes(pending[_HEADER.size : end]))
            del pending[:end]
        return messages

    def has_input(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def close(self) -> None:
        os.close(self.read_from)
        os.close(self._write_to)


def dumps(message: Any) -> bytes:
    """With the quick pickler if it can; cloudpickle also takes lambdas and an entry script's classes."""
    try:
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return bytes(cloudpickle.dumps(message))
