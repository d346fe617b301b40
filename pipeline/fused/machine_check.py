"""Finds out whether compiled code works on this machine.

A missing symbol, another calling convention or memory that may not be executed would kill the process. So wherever
the compiler's tests have not run, it first tries itself in a process of its own, and remembers a success.
"""

import hashlib
import os
import subprocess
import sys
from functools import cache

import llvmlite.binding as llvm
import torch

from pipeline.fused.codegen.cache import cached
from pipeline.fused.codegen.cpu import target_cpu
from pipeline.fused.codegen.native import compiler_version

_SWITCH = "RLPIPE_SELF_TEST"  # "1" asks for the self-test, and "0" skips it.


@cache
def why_machine_is_unfit() -> str | None:
    """Return why every step must run eagerly here, or None if it need not."""
    triple = llvm.get_process_triple()
    is_tested = triple.startswith("x86_64") and "linux" in triple
    if os.environ.get(_SWITCH, "0" if is_tested else "1") == "0":
        return None
    setting = f"{compiler_version()} {target_cpu()} {torch.__version__} {sys.version} {sys.executable}"
    try:
        cached("passed" + hashlib.sha256(os.fsencode(setting)).hexdigest()[:40], _run_self_test)
    except (OSError, subprocess.SubprocessError):
        return f"the compiler fails its self-test on {triple}: see `python -m {__package__}.self_test`"
    return None


def _run_self_test() -> bytes:
    variables = {**os.environ, _SWITCH: "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", f"{__package__}.self_test"]
    subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=300)
    return b""
