"""Trains shipped configs over several seeds, and scores the final weights, through the command line."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import click

MUST_REACH = {"cartpole_ppo": 495, "cartpole_dqn": 495, "pendulum_sac": -160, "cartpole_impala": 475}
_ON_CARTPOLE = ("a2c", "c51", "qrdqn", "rainbow", "discrete_sac", "recurrent_ppo", "r2d2")
FURTHER = {
    **{f"cartpole_{name}": 475 for name in _ON_CARTPOLE},
    **{f"pendulum_{name}": -200 for name in ("td3", "ddpg", "bc", "cql")},
    "spread_ippo": -20,
}
SCORING_SEED_OFFSET = 1_000


def rlpipe(*arguments: str) -> str:
    result = subprocess.run([sys.executable, "-m", "pipeline", *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise click.ClickException(f"rlpipe {' '.join(arguments)} failed:\n{result.stderr}")
    return result.stdout


def train_and_score(config: str, seed: int, overrides: tuple[str, ...]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        rlpipe("train", config, f"seed={seed}", f"run_dir={folder}", "eval.every=0", *overrides)
        scored = rlpipe("eval", folder, "--episodes", "100", "--seed", str(SCORING_SEED_OFFSET + seed), "--json")
        seconds = json.loads((Path(folder) / "summary.json").read_text())["train_seconds"]
    return json.loads(scored)["mean_return"], seconds


@click.command()
@click.argument("configs", nargs=-1, type=click.Choice([*MUST_REACH, *FURTHER, "further"]))
@click.option("--first-seed", default=0, show_default=True, help="Tune on other seeds than 0-4, which are reported.")
@click.option("--seeds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--jobs", type=click.IntRange(min=1), default=2, show_default=True)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="An override for every run.")
def main(configs: tuple[str, ...], first_seed: int, seeds: int, jobs: int, overrides: tuple[str, ...]) -> None:
    """Greedy return over 100 episodes, for each seed. Exits with 1 if a median falls short."""
    click.echo("| config | each seed | median | must reach | training, s |\n|---|---|---|---|---|")
    short, goals = [], MUST_REACH | FURTHER
    names = [name for each in configs or MUST_REACH for name in (FURTHER if each == "further" else [each])]
    with ThreadPoolExecutor(jobs) as pool:
        own_seeds = range(first_seed, first_seed + seeds)
        queued = [[pool.submit(train_and_score, config, seed, overrides) for seed in own_seeds] for config in names]
        for config, runs in zip(names, queued, strict=True):
            scores, seconds = zip(*(run.result() for run in runs), strict=True)
            each = ", ".join(f"{score:.1f}" for score in scores)
            click.echo(f"| {config} | {each} | {median(scores):.1f} | {goals[config]} | {median(seconds):.0f} |")
            if median(scores) < goals[config]:
                short.append(config)
    if short:
        raise click.ClickException(f"Short of the score: {', '.join(short)}.")


if __name__ == "__main__":
    main()
