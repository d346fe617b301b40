"""Scores a policy over whole episodes."""

import copy
import inspect
from typing import Any

from pipeline.connectors.history import seen_by
from pipeline.envs.manager import EnvManager
from pipeline.kernel.errors import UsageError
from pipeline.policies.acting import PolicyRunner
from pipeline.policies.stock import StockPolicy
from pipeline.system.seeding import seeded_globals


def evaluate(policy: Any, env: EnvManager, episodes: int, seed: int) -> list[float]:
    """The greedy returns of this many episodes. Leaves the policy and the global generators as they were.

    Each env has a fixed share of the episodes. Taking the first to finish would favour short ones.
    """
    if env.is_collected_from:
        raise UsageError(
            "Evaluation would cut the collector's episodes. Give it make_env_manager(cfg, evaluation=True)."
        )
    method = "greedy" if hasattr(policy, "greedy") else "collect"
    # A policy of the user's own may have a random stream or per-env state, which training relies on.
    duplicate = None if isinstance(policy, StockPolicy) else _copy_of(policy, is_needed=method == "collect")
    if duplicate is not None:
        policy = duplicate
        policy.reset(list(range(env.env_num)))
    kwargs = {"eps": 0.0} if method == "collect" and "eps" in inspect.signature(policy.collect).parameters else {}
    env.require_dense()
    env = seen_by(policy, env)
    actor = PolicyRunner(policy, method, env.env_num, env)
    shares = [(episodes + index) // env.env_num for index in reversed(range(env.env_num))]
    returns: list[list[float]] = [[] for _ in shares]
    with seeded_globals(seed):
        env.seed(seed)
        env.reset()
        while episodes > 0:
            finished = env.step(actor.act(env.ready, kwargs)["action"]).finished
            for episode in finished:
                if len(returns[episode.env_id]) < shares[episode.env_id]:
                    returns[episode.env_id].append(episode.total_reward)
                    episodes -= 1
            if finished and duplicate is not None:
                policy.reset([episode.env_id for episode in finished])
    return [each for of_env in returns for each in of_env]


def _copy_of(policy: Any, *, is_needed: bool) -> Any:
    try:
        return copy.deepcopy(policy)
    except Exception as error:
        if not is_needed:
            return None
        raise UsageError(
            f"{type(policy).__name__} has no greedy(obs) method and can't be copied for evaluation ({error}). "
            "Add greedy(obs), which returns the best `action` for each row."
        ) from error
