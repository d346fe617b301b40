"""Markdown tables, printed a row at a time."""

from collections.abc import Sequence
from statistics import median

import click


def start_table(*headings: str) -> None:
    click.echo()
    row(*headings)
    click.echo("|---" * len(headings) + "|")


def row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")


def ratio_cells(above: Sequence[float], below: Sequence[float], target: float | None) -> tuple[str, str, str]:
    """The median and the range of the pairs' ratios, and the target with its verdict."""
    ratios = [one / other for one, other in zip(above, below, strict=True)]
    middle = median(ratios)
    verdict = "" if target is None else f"{target:g}x" + (", missed" if middle < target else "")
    return f"{middle:.2f}x", f"{min(ratios):.2f}-{max(ratios):.2f}", verdict or ("the peer wins" if middle < 1 else "")
