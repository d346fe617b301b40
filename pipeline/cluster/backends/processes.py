"""The `process` backend: nodes are child processes, and arrays reach them through shared memory."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pipeline.cluster.node import serve
from pipeline.cluster.plan import Backend
from pipeline.envs.workers.process_main import die_with_parent
from pipeline.envs.workers.shared_memory import anonymous_file
from pipeline.kernel.errors import UsageError
from pipeline.kernel.router import Role

_INLINE_BYTES = 4096


class Child:
    """Runs a module with these arguments after the number of its lifeline, and dies with this process."""

    def __init__(self, module: str, arguments: Sequence[Any], descriptors: Sequence[int] = ()) -> None:
        theirs, self._lifeline = os.pipe()
        path = os.pathsep.join(each or os.getcwd() for each in map(str, sys.path))
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, (theirs, *arguments))],
            pass_fds=(theirs, *descriptors),
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C goes to node 0 alone.
        )
        os.close(theirs)

    def kill(self) -> None:
        if self._popen.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()
            os.close(self._lifeline)

    @staticmethod
    def begin(lifeline: int) -> None:
        """In the child."""
        os.set_inheritable(lifeline, False)
        die_with_parent(lifeline)
        signal.signal(signal.SIGTERM, lambda number, frame: None)  # Node 0 needs it to finish the iteration.


class MemoryConnection:
    """A message of any size is a file in memory, of which the socket carries only the descriptor."""

    def __init__(self, own: socket.socket, child: Child | None = None) -> None:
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
            return MemoryConnection(ours, Child(__name__, [theirs.fileno()], [theirs.fileno()]))

    def share_buffer(self, buffer: Any) -> Any:
        if not getattr(buffer, "is_shared", False):
            raise UsageError(
                "cluster.replay: to write straight to it, collectors need a buffer with replay.shared=true."
            )
        return buffer


if __name__ == "__main__":
    Child.begin(int(sys.argv[1]))
    os.set_inheritable(int(sys.argv[2]), False)
    serve(MemoryConnection(socket.socket(fileno=int(sys.argv[2]))))
