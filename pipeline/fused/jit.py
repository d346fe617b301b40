"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

# All of fastmath but "nnan" and "ninf", with which the checks for NaN would be compiled away.
_FASTMATH = {"reassoc", "contract", "arcp", "nsz"}


def kernel(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile for exactly this signature, at import, and cache the result on disk if there is a place."""

    def compile_kernel(function: Callable[..., Any]) -> Any:
        options: dict[str, Any] = {"fastmath": _FASTMATH, "error_model": "numpy"}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # No writable cache folder.
            return numba.njit(signature, **options)(function)

    return compile_kernel
