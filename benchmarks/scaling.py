"""The cost of an env step as envs get more and runs get longer: ppo-cartpole's work on `vector` and `batched`."""

from dataclasses import replace
from statistics import median

import click

from benchmarks import floor
from benchmarks.sides import run_rlpipe
from benchmarks.tables import row, start_table
from benchmarks.workloads import WORKLOADS, Workload


def scaled(env_type: str, envs: int, steps: int) -> Workload:
    overrides = {"env.type": env_type, "log.progress": False}
    collect = 128 * envs
    return replace(
        WORKLOADS["ppo-cartpole"], envs=envs, collect=collect, warm_up=collect, steps=steps, overrides=overrides
    )


RUNS = [
    scaled("vector", 8, 102_400),
    scaled("vector", 80, 307_200),
    scaled("vector", 256, 327_680),
    scaled("vector", 800, 307_200),
    scaled("vector", 256, 3_276_800),
    *(scaled("batched", envs, 3_276_800) for envs in (256, 2_560, 25_600)),
]


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--type", "env_type", type=click.Choice(["vector", "batched"]), help="Run only this env.type.")
def main(rounds: int, env_type: str | None) -> None:
    """Medians over rounds that each make every run. Run it on an idle machine."""
    runs = [each for each in RUNS if env_type in (None, each.env_type)]
    results = [[(run_rlpipe(each, seed), floor.rate(each)) for each in runs] for seed in range(rounds)]
    start_table(
        "env.type", "envs", "env steps", "µs a step", "range", "steps per CPU second", "floor", "share of the floor"
    )
    for workload, found in zip(runs, zip(*results, strict=True), strict=True):
        costs = [run.cpu_seconds / run.env_steps * 1e6 for run, _ in found]
        rate, best = 1e6 / median(costs), median(best for _, best in found)
        spread = f"{min(costs):.2f}-{max(costs):.2f}"
        row(
            workload.env_type,
            f"{workload.envs:,}",
            f"{workload.steps:,}",
            f"{median(costs):.2f}",
            spread,
            f"{rate:,.0f}",
            f"{best:,.0f}",
            f"{rate / best:.0%}",
        )


if __name__ == "__main__":
    main()
