"""The `rlpipe` command."""

__all__: list[str] = []
