"""Run directories, checkpoints and metrics. docs/runs.md describes the formats."""

__all__: list[str] = []
