"""Runs each workload on rlpipe and on its peers in turn, several times over, and prints the ratios."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from statistics import median

import click

from benchmarks import floor, release, rltools_build
from benchmarks.tables import ratio_cells, row, start_table
from benchmarks.workloads import RELEASE, WORKLOADS, CannotRun, Measurement, Peer
from pipeline import OnlineRLContext, Task

# Each side, with the modules that it needs beyond rlpipe's own.
NEEDS = {
    "SB3": ["stable_baselines3"],
    "SBX": ["sbx"],
    "TorchRL": ["torchrl"],
    "RLtools": ["rltools", "scipy_openblas32"],
    "Rejax": [],
    "rlpipe": [],
    RELEASE: [],
}
REJAX_VENV = release.CACHE / "rejax"  # The Makefile builds it.


def prepare(side: str) -> None:
    """Raise `CannotRun` if this machine lacks something that the side needs."""
    if missing := [module for module in NEEDS[side] if find_spec(module) is None]:
        raise CannotRun(f"it needs {' and '.join(missing)}, of the extra `bench`, which `make bench` installs.")
    if side == "RLtools":
        rltools_build.find_compiler()
    elif side == "Rejax" and not (REJAX_VENV / ".installed").exists():
        raise CannotRun("it needs a venv of its own, which `make rejax` builds.")
    elif side == RELEASE:
        release.checkout()


def why_skipped(name: str) -> str | None:
    """Say why this machine can't do a workload, if it can't."""
    if WORKLOADS[name].overrides.get("precision") != "bfloat16":
        return None
    import torch

    from pipeline.fused.bfloat16 import has_bfloat16

    return None if has_bfloat16(torch.device("cpu")) else "this CPU has no bfloat16"


def measure(name: str, side: str, seed: int) -> Measurement:
    """In a process of its own, so that no side inherits another's threads or heap."""
    tree, library = (release.checkout(), "rlpipe") if side == RELEASE else (release.ROOT, side)
    python = REJAX_VENV / "bin/python" if side == "Rejax" else sys.executable
    command = [python, "-m", "benchmarks.sides", name, library, str(seed)]
    # The tree comes before an installed rlpipe, which may be another one.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))}
    result = subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True, check=False)
    if result.returncode:
        # RLtools prints its compiler's errors to standard output.
        raise click.ClickException(f"{name} failed on {side}:\n{result.stdout}{result.stderr}")
    return Measurement(*json.loads(result.stdout.splitlines()[-1]))


def check_work(name: str, side: str, found: Measurement) -> None:
    """Hold a side to the steps and updates of the workload."""
    steps = WORKLOADS[name].steps_on(side)
    updates = round(steps * WORKLOADS[name].updates_per_step)
    if (found.env_steps, found.updates) != (steps, updates):
        raise click.ClickException(
            f"{name} asks for {steps:,} env steps and {updates:,} updates, "
            f"but {side} made {found.env_steps:,} and {found.updates:,}."
        )


def families(chosen: dict[str, list[Peer]]) -> list[dict[str, list[Peer]]]:
    """Group each workload with its variants, whose rows need the same runs of a peer."""
    groups: dict[str, dict[str, list[Peer]]] = {}
    for name, peers in chosen.items():
        groups.setdefault(peers[0].workload or name, {})[name] = peers
    return list(groups.values())


def compare(family: dict[str, list[Peer]], pairs: int) -> None:
    """Print a family's rows. A round makes each run that they need once, and gives each row a pair."""
    workload = WORKLOADS[next(iter(family))]
    runs: dict[tuple[str, str], list[Measurement]] = {
        (each.workload or name, each.side): [] for name, peers in family.items() for each in (Peer("rlpipe"), *peers)
    }
    by_env_type = {WORKLOADS[name].env_type: WORKLOADS[name] for name in reversed(family)}
    floors: dict[str, list[float]] = {env_type: [] for env_type in by_env_type}
    for seed in range(pairs):
        for env_type, each in by_env_type.items():
            floors[env_type].append(workload.threads == 1 and floor.rate(each))
        for (name, side), found in runs.items():
            found.append(measure(name, side, seed))
            check_work(name, side, found[-1])
    clock = "cpu_seconds" if workload.threads == 1 else "wall_seconds"
    rates = {key: [run.env_steps / getattr(run, clock) for run in found] for key, found in runs.items()}
    cells = {
        key: (f"{median(rates[key]):,.0f}", f"{median(run.peak_megabytes for run in found):,.0f}")
        for key, found in runs.items()
    }
    for name, peers in family.items():
        best = f"{median(floors[WORKLOADS[name].env_type]):,.0f}" if workload.threads == 1 else ""
        for peer in peers:
            ours, theirs = (name, "rlpipe"), (peer.workload or name, peer.side)
            label = peer.side if peer.workload is None else f"{peer.side} on {peer.workload}"
            row(name, best, *cells[ours], label, *cells[theirs], *ratio_cells(rates[ours], rates[theirs], peer.target))


def chosen_peers(names: Sequence[str], sides: Sequence[str]) -> dict[str, list[Peer]]:
    """Map each workload to those of its peers that run. A side that was asked for and can't run is an error."""
    usable = []
    for side in dict.fromkeys(peer.side for name in names or WORKLOADS for peer in WORKLOADS[name].peers):
        if sides and side not in sides:
            continue
        try:
            prepare(side)
            usable.append(side)
        except CannotRun as reason:
            if sides:
                raise click.ClickException(f"{side} can't run: {reason}") from None
            click.echo(f"{side} is left out: {reason}", err=True)
    chosen = {name: [peer for peer in WORKLOADS[name].peers if peer.side in usable] for name in names or WORKLOADS}
    for name in names:
        if not chosen[name]:
            own = ", ".join(peer.side for peer in WORKLOADS[name].peers)
            raise click.ClickException(f"{name} has no peer left to run. It is compared with {own}.")
    return {name: peers for name, peers in chosen.items() if peers}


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
@click.option("--peer", "sides", type=click.Choice(list(NEEDS)), multiple=True, help="Run only these. Repeatable.")
def main(workloads: tuple[str, ...], pairs: int, sides: tuple[str, ...]) -> None:
    """Env steps per CPU second; with two threads, per second of wall time. Run it on an idle machine."""
    chosen = chosen_peers(workloads, sides)
    start_table("workload", "floor", "rlpipe", "MB", "peer", "its rate", "its MB", "ratio", "range", "target")
    skipped = {name: reason for name in chosen if (reason := why_skipped(name))}
    for family in families({name: peers for name, peers in chosen.items() if name not in skipped}):
        compare(family, pairs)
    for name, reason in skipped.items():
        row(name, *[""] * 8, f"skipped: {reason}")
    for middleware in (plain, generator):
        overhead = median(loop_overhead(middleware) for _ in range(5))
        click.echo(f"Loop overhead, {middleware.__name__} middleware: {overhead:.2f} µs a call")


if __name__ == "__main__":
    main()
