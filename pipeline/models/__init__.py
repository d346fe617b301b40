"""Torch modules, action distributions, and the optimizer that the policies share."""

__all__: list[str] = []
