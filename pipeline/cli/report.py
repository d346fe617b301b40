"""The lines that a command prints when training has ended."""

from collections.abc import Mapping
from typing import Any

import click


def report_training(summary: Mapping[str, Any] | None) -> None:
    """Print a run's summary.json and its `run_dir`. A script reports for itself, and so has no summary."""
    if summary is None:
        return
    score = "" if summary["eval_value"] is None else f" Evaluation return: {summary['eval_value']:.1f}."
    click.echo(
        f"Trained for {summary['env_step']:,} env steps and {summary['train_iter']:,} updates "
        f"in {summary['train_seconds']:.1f} s.{score}\nRun directory: {summary['run_dir']}"
    )
