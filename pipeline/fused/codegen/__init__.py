"""Emits LLVM kernels for statements, and compiles and caches them."""
