"""What hindsight, offline and multi-agent learning gain over doing without."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import click
import numpy as np

from benchmarks.scores import SCORING_SEED_OFFSET, train_and_score
from pipeline import load_config
from pipeline.datasets.pendulum import mixed
from pipeline.envs import make_env_manager
from pipeline.evaluation import evaluate
from pipeline.policies.uniform import RandomPolicy


def random_play(config: str, episodes: int = 1000) -> float:
    with closing(make_env_manager(load_config(config), evaluation=True)) as env:
        return float(np.mean(evaluate(RandomPolicy(env, 0, None), env, episodes, SCORING_SEED_OFFSET)))


@click.command()
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--jobs", type=click.IntRange(min=1), default=2, show_default=True)
def main(seeds: int, jobs: int) -> None:
    """Greedy return over 100 episodes, for each seed. Exits with 1 if a median misses its goal."""
    episodes = mixed()["rewards"].reshape(-1, 200).sum(axis=1)
    of_data, of_expert, of_chance = episodes.mean(), episodes[::2].mean(), random_play("spread_mappo")
    click.echo(f"The Pendulum dataset's mean return is {of_data:.1f}, and its expert's {of_expert:.1f}.")
    click.echo(f"Random play on simple_spread returns {of_chance:.2f}.\n")
    goals = [
        ("bitflip_her", (), "at least", 0.9),
        ("bitflip_her", ("hindsight=none",), "under", 0.2),
        ("pendulum_iql", (), "at least", (of_data + of_expert) / 2),
        ("spread_mappo", (), "at least", 0.75 * of_chance),
    ]
    click.echo("| run | each seed | median | goal |\n|---|---|---|---|")
    missed = []
    with ThreadPoolExecutor(jobs) as pool:
        runs = [[pool.submit(train_and_score, config, seed, own) for seed in range(seeds)] for config, own, *_ in goals]
        for (config, overrides, side, goal), own in zip(goals, runs, strict=True):
            name, scores = " ".join([config, *overrides]), [run.result()[0] for run in own]
            each = ", ".join(f"{score:.2f}" for score in scores)
            click.echo(f"| {name} | {each} | {median(scores):.2f} | {side} {goal:.2f} |")
            if (median(scores) >= goal) != (side == "at least"):
                missed.append(name)
    if missed:
        raise click.ClickException(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
