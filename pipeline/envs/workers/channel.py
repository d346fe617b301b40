"""A two-way pipe for byte messages between a manager and a worker process."""

import os
import struct

from pipeline.system.portability import POLL_INPUT, new_poller

_HEADER = struct.Struct("<Q")
_CHUNK = 1 << 16


class Channel:
    """Does what `multiprocessing.Connection` does, at a fraction of the cost for each message."""

    def __init__(self, read_from: int, write_to: int) -> None:
        self.read_from, self._write_to = read_from, write_to
        self._poller = new_poller()
        self._poller.register(read_from, POLL_INPUT)
        self._received, self.unsent = bytearray(), bytearray()

    def send(self, payload: bytes) -> None:
        """Send a message. What a full non-blocking pipe does not take waits in `unsent` for a later `flush`."""
        self.unsent += _HEADER.pack(len(payload)) + payload
        self.flush()

    def flush(self) -> bool:
        """Write as much of `unsent` as possible, and return whether anything went out."""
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
