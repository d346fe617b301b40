"""Files in memory, through which processes share arrays."""

import os
import tempfile


def anonymous_file(size: int = 0) -> int:
    """Open a file without a name, which therefore can't outlive its users, and return its descriptor."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rlpipe")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
