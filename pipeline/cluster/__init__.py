"""Runs one script as many nodes. A backend starts them, and connects each to node 0; nothing else differs."""

__all__: list[str] = []
