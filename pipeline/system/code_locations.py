"""Tells whose code a file is: rlpipe's, the standard library's, an installed package's, or the user's."""

import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

RLPIPE_ROOT = Path(__file__).resolve().parents[2]
_LIBRARY_FOLDER = re.compile(r"/(site-packages|dist-packages|lib(64)?/python\d[.\d]*t?)(/|$)")  # Of any Python.


def is_rlpipes(path: Path) -> bool:
    return any(path.resolve().is_relative_to(RLPIPE_ROOT / package) for package in ("pipeline", "middleware"))


def is_installed(path: Path) -> bool:
    """Tell whether a path is in the standard library or the installed packages, of this Python or of another."""
    return is_of_this_python(path) or any(_LIBRARY_FOLDER.search(each.as_posix()) for each in (path, path.resolve()))


def is_of_this_python(path: Path) -> bool:
    return any(map(path.resolve().is_relative_to, _library_folders()))


def is_inside(path: Path, folder: Path) -> bool:
    """Tell whether a path is in a folder, by whatever links or spelling either is reached."""
    # A link to a file counts where it lies too, because Python looks for the compiled file beside the link.
    real = path.resolve()
    for each in (real, *real.parents, *([] if path.is_dir() else (path.parent.resolve() / path.name).parents)):
        with suppress(OSError):
            if each.samefile(folder):
                return True
    return False


def paths_of(module_name: str) -> list[Path] | None:
    """Return a module's file, or a namespace package's folders. It imports the module's parents, but not the module.

    A module that is built into Python has none. The result is None if there is no such module.
    """
    if (module := sys.modules.get(module_name)) is not None:
        file, folders = vars(module).get("__file__"), vars(module).get("__path__")
    elif (spec := importlib.util.find_spec(module_name)) is not None:
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    else:
        return None
    return [Path(os.path.abspath(each)) for each in ([file] if file else folders or ())]


@cache
def imports_any(package: Path, libraries: Sequence[str]) -> bool:
    """Tell from the source of a package, given as its file or folder, whether it imports one of these libraries."""
    statement = re.compile(rf"^[ \t]*(from|import) +([\w.]+, *)*({'|'.join(libraries)})\b".encode(), re.MULTILINE)
    folder = package.parent if package.name == "__init__.py" else package
    return any(statement.search(file.read_bytes()) for file in (folder.rglob("*.py") if folder.is_dir() else [package]))


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    return [Path(each).resolve() for each in (*folders, *site.getsitepackages(), site.getusersitepackages())]
