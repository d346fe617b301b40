"""The cost of an env step as envs get more and runs get longer: ppo-cartpole's work on the `vector` manager."""

from dataclasses import replace
from statistics import median

import click

from benchmarks import floor
from benchmarks.sides import run_rlpipe
from benchmarks.tables import row, start_table
from benchmarks.workloads import WORKLOADS, Workload


def on_vector(envs: int, steps: int) -> Workload:
    overrides = {"env.type": "vector", "log.progress": False}
    collect = 128 * envs
    return replace(
        WORKLOADS["ppo-cartpole"], envs=envs, collect=collect, warm_up=collect, steps=steps, overrides=overrides
    )


RUNS = [
    on_vector(8, 102_400),
    on_vector(80, 307_200),
    on_vector(256, 327_680),
    on_vector(800, 307_200),
    on_vector(256, 3_276_800),
]


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(rounds: int) -> None:
    """Medians over rounds that each make every run. Run it on an idle machine."""
    results = [[(run_rlpipe(each, seed), floor.rate(each)) for each in RUNS] for seed in range(rounds)]
    start_table("envs", "env steps", "µs a step", "range", "steps per CPU second", "floor", "share of the floor")
    for workload, found in zip(RUNS, zip(*results, strict=True), strict=True):
        costs = [run.cpu_seconds / run.env_steps * 1e6 for run, _ in found]
        rate, best = 1e6 / median(costs), median(best for _, best in found)
        spread = f"{min(costs):.1f}-{max(costs):.1f}"
        row(
            workload.envs,
            f"{workload.steps:,}",
            f"{median(costs):.1f}",
            spread,
            f"{rate:,.0f}",
            f"{best:,.0f}",
            f"{rate / best:.0%}",
        )


if __name__ == "__main__":
    main()
