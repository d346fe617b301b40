"""Scores a policy over whole episodes."""

import copy
from typing import Any

from pipeline.acting import Actor
from pipeline.envs.manager import EnvManager
from pipeline.errors import UsageError
from pipeline.seeding import seeded_globals


def evaluate(policy: Any, env: EnvManager, episodes: int, seed: int) -> list[float]:
    """The greedy returns of this many episodes. Leaves the policy and the global generators as they were.

    Each env has a fixed share of the episodes. Taking the first to finish would favour short ones.
    """
    method = "greedy" if hasattr(policy, "greedy") else "collect"
    if method == "collect":
        policy = _copy_of(policy)
        policy.reset(list(range(env.env_num)))
    actor = Actor(policy, method, env.env_num)
    shares = [(episodes + index) // env.env_num for index in reversed(range(env.env_num))]
    returns: list[list[float]] = [[] for _ in shares]
    with seeded_globals(seed):
        env.seed(seed)
        env.reset()
        while episodes > 0:
            finished = env.step(actor.act(env.ready, {})["action"]).finished
            for episode in finished:
                if len(returns[episode.env_id]) < shares[episode.env_id]:
                    returns[episode.env_id].append(episode.total_reward)
                    episodes -= 1
            if finished and method == "collect":
                policy.reset([episode.env_id for episode in finished])
    return [each for of_env in returns for each in of_env]


def _copy_of(policy: Any) -> Any:
    """`collect` may advance a random stream or per-env state, which training relies on."""
    try:
        return copy.deepcopy(policy)
    except Exception as error:
        raise UsageError(
            f"{type(policy).__name__} has no greedy(obs) method and can't be copied for evaluation ({error}). "
            "Add greedy(obs), which returns the best `action` for each row."
        ) from error
