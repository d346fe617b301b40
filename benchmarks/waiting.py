"""What a user waits for: the whole process, from the command to a solved CartPole, in wall time."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click

from benchmarks.tables import ratio_cells, row, start_table

SOLVED = 475
Result = tuple[float, int]  # Seconds and env steps.


def timed(command: list[object], folder: str, variables: dict[str, str]) -> tuple[float, str]:
    began = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *map(str, command)], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    if result.returncode:
        raise click.ClickException(f"{command} failed:\n{result.stderr}")
    return time.perf_counter() - began, result.stdout


def checked(side: str, seconds: float, steps: int, score: float) -> Result:
    if score < SOLVED:
        click.echo(f"A seed of {side} ended unsolved, at a return of {score}. Its time is that to the end.")
    return seconds, steps


def rlpipe(seed: int, stop_value: float, is_first_run: bool = False) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        stop = [f"eval.stop_value={stop_value}"] if math.isfinite(stop_value) else []
        command = ["-m", "pipeline", "train", "cartpole_ppo", f"seed={seed}", "run_dir=run", "eval.every=10000", *stop]
        seconds, _ = timed([*command], folder, {"RLPIPE_CACHE_DIR": f"{folder}/cache"} if is_first_run else {})
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
    return checked("rlpipe", seconds, summary["env_step"], summary["eval_value"])


def sb3(seed: int, stop_value: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        seconds, output = timed([Path(__file__).with_name("zoo_cartpole.py").resolve(), seed, stop_value], folder, {})
    steps, score = output.split()[-2:]
    return checked("SB3", seconds, int(steps), float(score))


@click.command()
@click.option("--seeds", type=click.IntRange(min=1), default=5, show_default=True)
def main(seeds: int) -> None:
    """Both sides play 10 greedy episodes every 10,000 steps, and save at the end. Run it on an idle machine."""
    rlpipe(seeds, SOLVED)  # Fills the cache of kernels.
    start_table("until", "kernel cache", "rlpipe, s", "env steps", "SB3, s", "env steps", "ratio", "range", "target")
    for until, stop_value in ((f"an evaluation reaches {SOLVED}", SOLVED), ("100,000 steps", math.inf)):
        rounds = [
            (rlpipe(seed, stop_value), sb3(seed, stop_value), rlpipe(seed, stop_value, True)) for seed in range(seeds)
        ]
        warm, theirs, cold = (list(zip(*side, strict=True)) for side in zip(*rounds, strict=True))
        for cache, ours, target in (("warm", warm, 3), ("empty", cold, 1)):
            cells = [
                cell
                for seconds, steps in (ours, theirs)
                for cell in (f"{median(seconds):.1f}", f"{median(steps):,.0f}")
            ]
            row(until, cache, *cells, *ratio_cells(theirs[0], ours[0], target))


if __name__ == "__main__":
    main()
