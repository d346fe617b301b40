"""Runs each workload on rlpipe and on its peers in turn, several times over, and prints the ratios."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

import click

from benchmarks import floor
from benchmarks.tables import ratio_cells, row, start_table
from benchmarks.workloads import WORKLOADS, Measurement
from pipeline import OnlineRLContext, Task


def measure(name: str, side: str, seed: int) -> Measurement:
    """In a process of its own, so that no side inherits another's threads or heap."""
    command = [sys.executable, "-m", "benchmarks.sides", name, side, str(seed)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise click.ClickException(f"{name} failed on {side}:\n{result.stderr}")
    found = Measurement(*json.loads(result.stdout.splitlines()[-1]))
    if found.updates != found.env_steps * WORKLOADS[name].updates_per_step:
        raise click.ClickException(f"{side} did other work than {name} asks for: {found}.")
    return found


def compare(name: str, pairs: int) -> None:
    workload = WORKLOADS[name]
    runs: dict[str, list[Measurement]] = {side: [] for side in ("rlpipe", *workload.targets)}
    floors = []
    for seed in range(pairs):
        floors.append(workload.threads == 1 and floor.rate(workload))
        for side, found in runs.items():
            found.append(measure(name, side, seed))
    clock = "cpu_seconds" if workload.threads == 1 else "wall_seconds"
    rates = {side: [each.env_steps / getattr(each, clock) for each in found] for side, found in runs.items()}
    cells = {
        side: (f"{median(rates[side]):,.0f}", f"{median(each.peak_megabytes for each in found):,.0f}")
        for side, found in runs.items()
    }
    for peer, target in workload.targets.items():
        best = f"{median(floors):,.0f}" if all(floors) else ""
        row(name, best, *cells["rlpipe"], peer, *cells[peer], *ratio_cells(rates["rlpipe"], rates[peer], target))


def plain(ctx: OnlineRLContext) -> None:
    pass


def generator(ctx: OnlineRLContext) -> Iterator[None]:
    yield


def loop_overhead(middleware: object, length: int = 8, iterations: int = 50_000) -> float:
    """Microseconds per call in a list as long as a recipe's, with the context's renewal shared among them."""
    with Task().start(ctx=OnlineRLContext()) as task:
        for _ in range(length):
            task.use(middleware)
        began = time.process_time()
        task.run(iterations)
        return (time.process_time() - began) / (iterations * length) * 1e6


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--pairs", type=click.IntRange(min=1), default=5, show_default=True)
def main(workloads: tuple[str, ...], pairs: int) -> None:
    """Env steps per CPU second; with two threads, per second of wall time. Run it on an idle machine."""
    start_table("workload", "floor", "rlpipe", "MB", "peer", "its rate", "its MB", "ratio", "range", "target")
    for name in workloads or WORKLOADS:
        compare(name, pairs)
    for middleware in (plain, generator):
        overhead = median(loop_overhead(middleware) for _ in range(5))
        click.echo(f"Loop overhead, {middleware.__name__} middleware: {overhead:.2f} µs a call")


if __name__ == "__main__":
    main()
