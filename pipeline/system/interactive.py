"""Tells a notebook or a prompt, whose process outlives a run, from a script."""

import sys


def is_interactive() -> bool:
    """Tell whether this is Python's prompt, IPython or a Jupyter kernel, all of which define a prompt string."""
    return hasattr(sys, "ps1")
