"""Runs each workload on rlpipe and Stable-Baselines3 in interleaved pairs, and prints the ratios."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

import click

from benchmarks.workloads import WORKLOADS, Measurement
from pipeline import OnlineRLContext, Task


def measure(workload: str, side: str, seed: int) -> Measurement:
    """In a process of its own, so that neither side inherits the other's threads or heap."""
    command = [sys.executable, "-m", "benchmarks.workloads", workload, side, str(seed)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise click.ClickException(f"{workload} failed on {side}:\n{result.stderr}")
    return Measurement(*json.loads(result.stdout.splitlines()[-1]))


def compare(workload: str, pairs: int) -> str:
    ours, theirs = [], []
    for seed in range(pairs):
        one, other = measure(workload, "rlpipe", seed), measure(workload, "sb3", seed)
        # rlpipe makes its first off-policy update when warm-up ends, and SB3 one collection later.
        if one.env_steps != other.env_steps or not 0 <= one.updates - other.updates <= 1:
            raise click.ClickException(f"The sides did different work: rlpipe {one}, SB3 {other}.")
        ours.append(one.env_steps / one.cpu_seconds)
        theirs.append(other.env_steps / other.cpu_seconds)
        click.echo(f"{workload}, pair {seed + 1}: {ours[-1]:,.0f} against {theirs[-1]:,.0f} steps/s", err=True)
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return (
        f"| {workload} | {median(ours):,.0f} | {median(theirs):,.0f} | {median(ratios):.1f}x "
        f"| {min(ratios):.1f}-{max(ratios):.1f} | {WORKLOADS[workload].target:g}x |"
    )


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
    """Env steps per CPU second, on one thread. Run it on an idle machine."""
    rows = [compare(workload, pairs) for workload in workloads or WORKLOADS]
    click.echo("| workload | rlpipe | SB3 | median ratio | range | target |\n|---|---|---|---|---|---|")
    click.echo("\n".join(rows))
    for middleware in (plain, generator):
        overhead = median(loop_overhead(middleware) for _ in range(5))
        click.echo(f"Loop overhead, {middleware.__name__} middleware: {overhead:.2f} µs a call")


if __name__ == "__main__":
    main()
