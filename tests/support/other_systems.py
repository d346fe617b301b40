"""Makes a Python on Linux behave like one on Windows or macOS: it takes calls away, and adds their refusals.

It imports nothing of rlpipe, because it must run first.
"""

import errno
import fcntl
import mmap
import multiprocessing
import os
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import types
import warnings
from pathlib import Path

_LINUX_ONLY = {
    os: "memfd_create sched_getaffinity sched_setaffinity pipe2 fdatasync posix_fadvise posix_fallocate eventfd",
    select: "epoll poll POLLIN",
    fcntl: "F_SETSIG",
}
_UNIX_ONLY = {
    os: """sysconf fork forkpty killpg getpgid getpgrp setpgid setsid getuid geteuid getgid pread
        pwrite set_blocking get_blocking fchdir fchmod mkfifo nice getloadavg O_DIRECTORY O_NONBLOCK O_ASYNC""",
    signal: "SIGHUP SIGALRM SIGUSR1 SIGUSR2 SIGPIPE SIGQUIT pthread_kill pthread_sigmask setitimer alarm",
    socket: "send_fds recv_fds",
    mmap: "MADV_RANDOM",
}


def variables_for(system, folder):
    """Return an environment in which every Python, and each that it starts, pretends to run on this system."""
    Path(folder, "sitecustomize.py").write_text(f"from tests.support import other_systems\nother_systems.{system}()\n")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}
    code_page = {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    return variables | (code_page if system == "windows" else {})


def macos():
    _without_linux()
    real_fcntl, fcntl.F_FULLFSYNC = fcntl.fcntl, -51
    fcntl.fcntl = lambda file, command, *more: os.fsync(file) if command == -51 else real_fcntl(file, command, *more)
    _refuse(
        socket, "socketpair", errno.EPROTONOSUPPORT, lambda *args, **kw: socket.SOCK_SEQPACKET in [*args, *kw.values()]
    )


def windows():
    _without_linux()
    _remove(_UNIX_ONLY)
    for name in ("fcntl", "pwd", "grp", "termios", "pty"):
        sys.modules[name] = None
    sys.modules["msvcrt"] = types.SimpleNamespace(LK_NBLCK=2, locking=_locking)
    shutil._use_fd_functions = False
    _refuse(os, "open", errno.EACCES, lambda path, flags, *args, **kw: os.path.isdir(path) and not flags & os.O_RDWR)
    _refuse(os, "fsync", errno.EBADF, lambda file: fcntl.fcntl(file, fcntl.F_GETFL) & 3 == os.O_RDONLY)
    _refuse(os, "rename", errno.EEXIST, lambda source, target, **kwargs: os.path.exists(target))
    _refuse(os, "replace", errno.EACCES, lambda source, target, **kwargs: os.path.isdir(target))
    for name in ("unlink", "remove", "rmdir", "rename", "replace"):
        _refuse(os, name, errno.EACCES, lambda *paths, **kwargs: any(map(_is_in_use, paths)))
    _refuse(select, "select", errno.ENOTSOCK, lambda readers, *args: not all(map(_is_socket, readers)))
    unix_options = ("pass_fds", "preexec_fn", "start_new_session")
    _refuse(subprocess.Popen, "__init__", errno.ENOSYS, lambda *args, **kwargs: any(map(kwargs.get, unix_options)))
    subprocess.Popen.terminate = subprocess.Popen.kill
    warnings.filterwarnings("error", category=EncodingWarning, module="(pipeline|middleware)")


def _without_linux():
    import platformdirs  # noqa: F401  These have code for each system, and must load that for Linux.
    import psutil  # noqa: F401

    _remove(_LINUX_ONLY)
    _refuse(os, "open", errno.ENOENT, lambda path, *args, **kwargs: str(path).startswith("/proc/"))
    multiprocessing.set_start_method("spawn")
    os.environ.setdefault("RLPIPE_SELF_TEST", "1")


def _remove(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            vars(module).pop(name, None)


def _refuse(owner, name, code, is_refused):
    real = getattr(owner, name)

    def strict(*args, **kwargs):
        if is_refused(*args, **kwargs):
            raise OSError(code, os.strerror(code), str(args[:1]))
        return real(*args, **kwargs)

    setattr(owner, name, strict)


def _locking(descriptor, mode, length):
    assert os.lseek(descriptor, 0, os.SEEK_CUR) > os.fstat(descriptor).st_size, "Nobody could read the locked bytes."
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES)) from None


def _is_in_use(path):
    """Tell whether this process has the path, or something under it, open, mapped or as its working directory."""
    mapped = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines()]
    opened = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    place = os.path.abspath(path) + "/"
    is_multiprocessings = place.startswith("/dev/shm/")  # Which has other code for Windows.
    return not is_multiprocessings and any(f"{each}/".startswith(place) for each in [*mapped, *opened, os.getcwd()])


def _is_socket(file):
    return stat.S_ISSOCK(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode)
