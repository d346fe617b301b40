"""What RLtools needs to compile its C++, which it does on the first run, here against OpenBLAS."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks.workloads import CannotRun

CACHE = Path(tempfile.gettempdir(), "rltools")  # RLtools' own.


def find_compiler() -> str:
    """Return the C++ compiler, or raise if something that the build needs is missing."""
    if sys.platform != "linux":
        raise CannotRun("this benchmark links it to OpenBLAS only on Linux.")
    if (compiler := shutil.which("g++") or shutil.which("clang++")) is None:
        raise CannotRun("it needs a C++ compiler. Install g++ or clang++.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CannotRun("it needs Python's C headers. Install them, on Debian as python3-dev.")
    return compiler


def link_to_openblas() -> None:
    """RLtools takes no flags but those in the compiler's name, and looks for a BLAS only as `-lblas`."""
    import scipy_openblas32

    library = Path(scipy_openblas32.get_lib_dir(), scipy_openblas32.get_library(fullname=True))
    # A fixed place, because RLtools compiles again whenever the command changes.
    (folder := CACHE / "openblas").mkdir(parents=True, exist_ok=True)
    (folder / "libblas.so").unlink(missing_ok=True)
    (folder / "libblas.so").symlink_to(library)
    renamed = [f"-Dcblas_{name}=scipy_cblas_{name}" for name in ("sgemm", "dgemm")]
    command = [find_compiler(), *renamed, f"-L{folder}", f"-Wl,-rpath,{library.parent}"]
    os.environ.update(RL_TOOLS_COMPILER=shlex.join(command), RL_TOOLS_DISABLE_MKL="1", OPENBLAS_NUM_THREADS="1")
