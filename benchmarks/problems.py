"""The baselines behind the goals of the offline and multi-agent configs."""

from contextlib import closing

import numpy as np

from benchmarks.scoring import SCORING_SEED_OFFSET
from pipeline import load_config
from pipeline.datasets.pendulum import mixed
from pipeline.envs import make_env_manager
from pipeline.policies.random_actions import RandomPolicy
from pipeline.trained.evaluation import evaluate


def random_play(config: str, episodes: int = 1000) -> float:
    with closing(make_env_manager(load_config(config), evaluation=True)) as env:
        return float(np.mean(evaluate(RandomPolicy(env, 0, None), env, episodes, SCORING_SEED_OFFSET)))


if __name__ == "__main__":
    returns = mixed()["rewards"].reshape(-1, 200).sum(axis=1)
    print(f"The Pendulum dataset's mean return is {returns.mean():.1f}, and its expert's {returns[::2].mean():.1f}.")
    print(f"Random play on simple_spread returns {random_play('spread_mappo'):.2f}.")
