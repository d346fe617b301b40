"""Decorators that compile functions with numba, with the options that all of rlpipe's kernels share."""

from collections.abc import Callable
from typing import Any

import numba

from pipeline.kernel import startup

_OPTIONS: dict[str, Any] = {
    # Not "nnan" and "ninf", with which the checks for NaN would be compiled away.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    # Kernels allocate nothing, so they can do without reference counts on every array and slice.
    "_nrt": False,
    "no_cfunc_wrapper": True,  # Unused, and takes time to compile.
}


def kernel(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile for exactly this signature, at import, and cache the result on disk if there is a place."""

    def compile_kernel(function: Callable[..., Any]) -> Any:
        with startup.without("scipy.linalg"):  # numba would load it, only to see whether there is a BLAS.
            try:
                return _compile_with_cache(function, signature)
            except (RuntimeError, OSError):  # No writable cache folder.
                return numba.njit(signature, **_OPTIONS)(function)

    return compile_kernel


def _compile_with_cache(function: Callable[..., Any], signature: str) -> Any:
    cached = numba.njit(signature, cache=True, **_OPTIONS)
    try:
        return cached(function)
    except Exception:  # Unpickling a damaged file may raise anything. An error in the function itself comes again.
        numba.njit(cache=True)(function).recompile()  # With no signature to compile, this only empties the index.
        return cached(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is cached as a part of them."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return numba.njit(**options)(function)
