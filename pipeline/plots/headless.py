"""Sets the libraries that envs draw with to work without a display."""

import ctypes.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_exception

from pipeline.kernel.errors import UsageError

_FOR_PYGAME = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
_OPENGL_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}  # By their names in MUJOCO_GL, the quicker first.


def prepare_rendering() -> None:
    """Set what the user has not. dm_control reads MUJOCO_GL when it is imported, so call this before that."""
    for name, value in _FOR_PYGAME.items():
        os.environ.setdefault(name, value)
    if _lacks_display() and not os.environ.get("MUJOCO_GL") and (backends := _installed_backends()):
        os.environ["MUJOCO_GL"] = backends[0]


@contextmanager
def explaining_opengl() -> Iterator[None]:
    """Give the fix if OpenGL fails outside `render`, as it does for dm_control on being imported."""
    try:
        yield
    except Exception as error:
        if type(error) is UsageError or not is_from_opengl("".join(format_exception(error))):
            raise
        problem = str(error).partition("\n")[0].rstrip(". :")
        raise UsageError(f"OpenGL does not start, so the env can't be filmed: {problem}. {opengl_advice()}") from error


def is_from_opengl(traceback: str) -> bool:
    return (
        re.search(r"OpenGL|GLFW|\bEGL|OSMesa|gladLoadGL|MUJOCO_GL|[/\\](glfw|egl|osmesa)[/\\]", traceback) is not None
    )


def opengl_advice() -> str:
    """Say what to do about an error from OpenGL."""
    chosen, installed = os.environ.get("MUJOCO_GL"), _installed_backends()
    if not _lacks_display():
        return f"MuJoCo draws with OpenGL, through MUJOCO_GL={chosen or 'glfw'}. Check that this works here."
    cause = "Without a display, MuJoCo needs EGL or OSMesa"
    if others := [each for each in installed if each != chosen]:
        return f"{cause}. Start the command with MUJOCO_GL={others[0]}."
    if chosen == "osmesa" and installed:
        return f"{cause}. Install EGL (apt install libegl1), and start the command with MUJOCO_GL=egl."
    return f"{cause}. Install OSMesa (apt install libosmesa6), and start the command with MUJOCO_GL=osmesa."


def _lacks_display() -> bool:
    return sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _installed_backends() -> list[str]:
    return [backend for backend, library in _OPENGL_LIBRARIES.items() if ctypes.util.find_library(library)]
