"""Scores a policy over whole episodes."""

from collections.abc import Mapping

from pipeline.config.validated import Config, is_eps_greedy
from pipeline.envs.manager import EnvManager
from pipeline.kernel.errors import UsageError
from pipeline.policies.acting import PolicyRunner, seen_by
from pipeline.policies.adapter import adapt
from pipeline.system.seeding import seeded_globals


def episode_shares(episodes: int, env_num: int) -> list[int]:
    """Give each env a fixed share of the episodes. Taking the first to finish would favour short ones."""
    return [(episodes + index) // env_num for index in reversed(range(env_num))]


def final_exploration(cfg: Config | None) -> dict[str, float]:
    """Return the keywords with which `collect` explores at the end of training, when a middleware passes them."""
    if cfg is None or not is_eps_greedy(cfg):
        return {}
    eps = cfg.policy.eps
    return {"eps": eps["end"] if isinstance(eps, Mapping) else eps}


def evaluate(policy: object, env: EnvManager, episodes: int, seed: int, *, sample: bool = False) -> list[float]:
    """Play this many episodes greedily, and list their returns. The policy and the generators stay as they were.

    With `sample`, the policy explores as it does in collection, which draws from its own generator.
    """
    if env.is_collected_from:
        raise UsageError(
            "Evaluation would cut the collector's episodes. Give it make_env_manager(cfg, evaluation=True)."
        )
    acting = adapt(policy)
    if (duplicate := acting.evaluation_copy()) is not None:
        acting = duplicate
        duplicate.reset(list(range(env.env_num)))
    env.require_dense()
    env = seen_by(acting, env)
    runner = PolicyRunner(acting, "collect" if sample else "greedy", env.env_num, env)
    kwargs = final_exploration(acting.cfg) if sample else {}
    shares = episode_shares(episodes, env.env_num)
    returns: list[list[float]] = [[] for _ in shares]
    with seeded_globals(seed):
        env.seed(seed)
        env.reset()
        while episodes > 0:
            finished = env.step(runner.act(env.ready, kwargs)["action"]).finished
            for episode in finished:
                if len(returns[episode.env_id]) < shares[episode.env_id]:
                    returns[episode.env_id].append(episode.total_reward)
                    episodes -= 1
            if finished and duplicate is not None:
                duplicate.reset([episode.env_id for episode in finished])
    return [each for of_env in returns for each in of_env]
