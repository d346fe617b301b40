"""Settles where a run lies, once for each task."""

import os
from pathlib import Path

from pipeline.kernel.task import current_task


class _Settled(dict[str, Path]):
    def __init__(self) -> None:
        self.working_dir = os.getcwd()


def settle(run_dir: str | os.PathLike[str]) -> Path:
    """Return what this path meant when the task first named it, whatever `chdir` or a changed link has done since."""
    places = current_task().shared(_Settled) if current_task().running else _Settled()
    if (name := os.fspath(run_dir)) not in places:
        places[name] = Path(name).expanduser().resolve()
    return places[name]


def settled_working_dir() -> str:
    """Return the working directory at the time when the task first named a run directory."""
    return current_task().shared(_Settled).working_dir
