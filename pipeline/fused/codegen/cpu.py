"""The CPU that kernels are compiled for."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from pipeline.kernel.errors import UsageError

# Every later x86 CPU runs what is compiled for these. Others must name the features that they lack.
_PORTABLE = {"avx2": ("haswell", "+avx2,+fma"), "generic": ("generic", "")}


class Cpu(NamedTuple):
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def lanes(self) -> int:
        """How many float32 numbers a vector register holds."""
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.has("neon") else 16


def target_cpu() -> Cpu:
    """Return this machine's CPU, or the plainer one that `RLPIPE_CPU` names."""
    if not (name := os.environ.get("RLPIPE_CPU")):
        return _host()
    if name not in _PORTABLE or (name == "avx2" and not _host().has("avx2")):
        raise UsageError(f"RLPIPE_CPU is {name!r}. Unset it, or use generic, or avx2 on a CPU that has that.")
    return Cpu(*_PORTABLE[name])


@cache
def _host() -> Cpu:
    return Cpu(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
