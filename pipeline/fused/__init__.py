"""The CPU fast path for the stock MLPs: compiled kernels, and no autograd.

It works in place on the policy's torch parameters and optimizer state. Autograd is the reference.
A policy imports its own algorithm's module alone, because importing compiles.
"""

__all__: list[str] = []
