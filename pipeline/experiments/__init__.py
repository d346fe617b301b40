"""Runs that are driven from Python, and sets of seeds. docs/python.md and docs/experiments.md describe them."""

__all__: list[str] = []
