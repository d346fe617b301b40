"""Child processes that die with their parent, however that ends. Env workers, nodes and seeds all start here.

A child runs this module and not the user's script, so a script needs no `__main__` guard. It holds a pipe from its
parent, the lifeline, on whose closing its whole process group is killed.
"""

import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress


class ChildProcess:
    """Calls `main(*arguments)`, a function at the top of a module, in a new interpreter.

    The child inherits `descriptors`, and has the `default_variables` that this process's environment does not set.
    Its stdout and stderr go to `output`, unbuffered, if that is given. Schedulers send SIGTERM to every process of
    a job, so by default the child ignores it, and the parent can finish its iteration and save.
    """

    def __init__(
        self,
        main: Callable[..., object],
        *arguments: int | str,
        descriptors: Sequence[int] = (),
        default_variables: Mapping[str, str] | None = None,
        output: int | None = None,
        ignores_sigterm: bool = True,
    ) -> None:
        their_lifeline, lifeline = os.pipe()
        call = [f"{main.__module__}:{main.__name__}", arguments, their_lifeline, descriptors, ignores_sigterm]
        search_path = os.pathsep.join(os.path.abspath(each) for each in sys.path)
        try:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", *["-u"] * (output is not None), "-m", __name__, json.dumps(call)],
                pass_fds=(their_lifeline, *descriptors),
                env={**(default_variables or {}), **os.environ, "PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,  # Ctrl-C goes to the parent alone.
            )
        except BaseException:
            os.close(lifeline)
            raise
        finally:
            os.close(their_lifeline)
        self._lifeline: int | None = lifeline

    def kill(self) -> None:
        """End the child and every process that it has started, and wait for it. A second call does nothing."""
        if self._lifeline is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
            os.close(self._lifeline)
            self._lifeline = None


def _die_with_parent(lifeline: int) -> None:
    """Kill this process and its children when the pipe closes, which it does however the parent ends."""

    def kill_all(after_waiting: bool = False) -> None:
        if after_waiting:
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    import fcntl  # Here, so that the serial env manager needs no Unix.

    if not hasattr(fcntl, "F_SETSIG"):
        threading.Thread(target=kill_all, args=[True], daemon=True).start()
        return
    # The kernel sends the signal, so this works while an env hangs in C code and holds the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):
        kill_all()


def _run_as_child(
    main: str, arguments: list[int | str], lifeline: int, descriptors: list[int], ignores_sigterm: bool
) -> None:
    for descriptor in (lifeline, *descriptors):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    if ignores_sigterm:
        signal.signal(signal.SIGTERM, lambda number, frame: None)  # Not SIG_IGN, which its own children would inherit.
    pkgutil.resolve_name(main)(*arguments)


if __name__ == "__main__":
    _run_as_child(*json.loads(sys.argv[1]))
