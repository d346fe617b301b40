"""The `process` backend: nodes are child processes, and arrays reach them through shared memory."""

import pickle
import socket
from typing import Any

from pipeline.cluster.links.follower import serve
from pipeline.cluster.plan import Backend
from pipeline.kernel.errors import UsageError
from pipeline.kernel.router import Role
from pipeline.system.memory_files import anonymous_file
from pipeline.system.processes import ChildProcess

_INLINE_BYTES = 4096


class MemoryConnection:
    """A message of any size is a file in memory, of which the socket carries only the descriptor."""

    def __init__(self, own: socket.socket, child: ChildProcess | None = None) -> None:
        self._socket, self._child = own, child

    def send(self, message: Any) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(content) <= _INLINE_BYTES:
            self._socket.send(content)
            return
        with open(anonymous_file(len(content)), "wb") as file:
            file.write(content)
            file.flush()
            socket.send_fds(self._socket, [b"."], [file.fileno()])

    def recv(self) -> Any:
        content, descriptors, _, _ = socket.recv_fds(self._socket, _INLINE_BYTES, 1)
        if not content:
            self._socket.close()
            raise EOFError
        if not descriptors:
            return pickle.loads(content)
        with open(descriptors[0], "rb") as file:
            file.seek(0)
            return pickle.load(file)

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()

    def __del__(self) -> None:
        self._socket.close()


class ProcessBackend(Backend):
    def connect(self, node: int, role: Role, settings: Any) -> MemoryConnection:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            return MemoryConnection(
                ours, ChildProcess(_serve_on_socket, theirs.fileno(), descriptors=[theirs.fileno()])
            )

    def share_buffer(self, buffer: Any) -> Any:
        if not getattr(buffer, "is_shared", False):
            raise UsageError(
                "cluster.replay: to write straight to it, collectors need a buffer with replay.shared=true."
            )
        return buffer


def _serve_on_socket(descriptor: int) -> None:
    serve(MemoryConnection(socket.socket(fileno=descriptor)))
