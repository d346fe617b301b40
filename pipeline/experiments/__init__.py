"""One config trained with several seeds, side by side. docs/experiments.md describes it."""

__all__: list[str] = []
