"""How much more memory this process can take."""

from pipeline.system.portability import memory_headrooms


def available_memory() -> int:
    """Return the bytes of free RAM, or what the process's own cgroups or `ulimit -v` leave, if that is less."""
    return max(0, min(memory_headrooms()))
