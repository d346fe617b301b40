"""The `process` backend: nodes are child processes, and arrays reach them through shared memory."""

import pickle
import socket
import struct
from typing import TYPE_CHECKING, Any

from pipeline.cluster.follower import run_follower
from pipeline.cluster.links.transport import Backend, ConnectionToFollower
from pipeline.cluster.replay_handle import ReplayHandle
from pipeline.kernel.errors import UsageError
from pipeline.kernel.router import Role
from pipeline.system.portability import HAS_MEMORY_FILES, anonymous_file, receive_with_file, send_with_file
from pipeline.system.processes import ChildProcess

if TYPE_CHECKING:
    from pipeline.config.schema.common import ClusterSettings

_INLINE_BYTES = 4096
_LENGTH = struct.Struct("<Q")


class MemoryConnection:
    """Sends a message's length, and then the message, or for a large one on Linux, a file in memory that holds it."""

    def __init__(self, own: socket.socket, child: ChildProcess | None = None) -> None:
        self._socket, self._child = own, child

    def send(self, message: object) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(content) <= _INLINE_BYTES or not HAS_MEMORY_FILES:
            self._socket.sendall(_LENGTH.pack(len(content)) + content)
            return
        with open(anonymous_file(len(content)), "wb") as file:
            file.write(content)
            file.flush()
            send_with_file(self._socket, _LENGTH.pack(len(content)), file.fileno())

    def recv(self) -> Any:
        start, descriptor = receive_with_file(self._socket, _LENGTH.size)
        (length,) = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
        if descriptor is None:
            return pickle.loads(self._read(length))
        with open(descriptor, "rb") as file:
            file.seek(0)
            return pickle.load(file)

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()

    def __del__(self) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytearray:
        unread = memoryview(content := bytearray(length))
        while unread:
            if not (count := self._socket.recv_into(unread)):
                self._socket.close()
                raise EOFError
            unread = unread[count:]
        return content


class ProcessBackend(Backend):
    def connect(self, node: int, role: Role, settings: "ClusterSettings") -> ConnectionToFollower:
        ours, theirs = socket.socketpair()
        with theirs:
            return MemoryConnection(
                ours, ChildProcess(_follow_on_socket, theirs.fileno(), descriptors=[theirs.fileno()])
            )

    def share_buffer(self, buffer: ReplayHandle) -> ReplayHandle:
        if not buffer.is_shared:
            raise UsageError(
                "cluster.replay: to write straight to it, collectors need a buffer with replay.shared=true."
            )
        return buffer


def _follow_on_socket(descriptor: int) -> None:
    run_follower(MemoryConnection(socket.socket(fileno=descriptor)))
