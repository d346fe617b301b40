"""The `process` backend: nodes are child processes, and arrays reach them through shared memory."""

import pickle
import socket
from typing import TYPE_CHECKING, Any

from pipeline.cluster.follower import run_follower
from pipeline.cluster.links.transport import Backend, ConnectionToFollower
from pipeline.cluster.replay_handle import ReplayHandle
from pipeline.kernel.errors import UsageError
from pipeline.kernel.router import Role
from pipeline.system.portability import anonymous_file
from pipeline.system.processes import ChildProcess

if TYPE_CHECKING:
    from pipeline.config.schema.common import ClusterSettings

_INLINE_BYTES = 4096


class MemoryConnection:
    """A small message goes through the socket. A large one is a file in memory, and only its descriptor is sent."""

    def __init__(self, own: socket.socket, child: ChildProcess | None = None) -> None:
        self._socket, self._child = own, child

    def send(self, message: object) -> None:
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
    def connect(self, node: int, role: Role, settings: "ClusterSettings") -> ConnectionToFollower:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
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
