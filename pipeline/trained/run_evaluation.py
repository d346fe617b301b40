"""Plays a run's policy on the env that it was trained on, or on one that overrides have changed."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import torch

from pipeline.config.overrides import Overrides
from pipeline.config.validated import Config
from pipeline.envs.factory import make_env_manager
from pipeline.envs.faults import EnvError
from pipeline.envs.manager import EnvManager
from pipeline.kernel import startup
from pipeline.system.seeding import derive_seed, seeded_globals
from pipeline.system.threads import allowed_threads
from pipeline.trained.env_choice import config_to_play
from pipeline.trained.env_overrides import EnvOverrides
from pipeline.trained.evaluation import evaluate
from pipeline.trained.loading import policy_of
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.stored_run import opened_run
from pipeline.trained.team import TrainedTeam


def first_env_seed(seed: int) -> int:
    return derive_seed(seed, "scoring")


def score_run(
    run_dir: str | os.PathLike[str],
    episodes: int,
    seed: int,
    *,
    best: bool = False,
    overrides: Overrides = (),
    trust: bool = False,
) -> list[float]:
    """List the returns of this many greedy episodes with a run's newest or `best` checkpoint.

    `overrides` change the env, and `trust` is that of `load_policy`.
    """
    with policy_and_env(run_dir, episodes, seed, best=best, overrides=overrides, trust=trust) as (trained, env):
        return evaluate(trained.adapted, env, episodes, first_env_seed(seed))


@contextmanager
def policy_and_env(
    run_dir: str | os.PathLike[str], episodes: int, seed: int, *, best: bool, overrides: Overrides, trust: bool
) -> Iterator[tuple[TrainedPolicy | TrainedTeam, EnvManager]]:
    """Yield a run's policy, and evaluation envs for this many episodes."""
    changes = EnvOverrides(overrides)
    with opened_run(run_dir, trust=trust, is_typed=changes.is_typed) as run:
        trained = policy_of(run, best=best)
        # Loading leaves torch its thread for each core, and those would spin while other runs need the cores.
        torch.set_num_threads(allowed_threads(run.config.get("threads") or 1))
        cfg = config_to_play(run, trained, changes)
        startup.end()
        cfg.eval.episodes = episodes
        with closing(_opened_envs(cfg, first_env_seed(seed))) as env:
            changes.check_fit(trained.adapted, env)
            env.use_statistics(trained.training_envs["statistics"])
            yield trained, env


def _opened_envs(cfg: Config, seed: int) -> EnvManager:
    """Open ten envs if they are cheap and the config leaves it open, or else as many as training had."""
    if cfg.eval.num_envs is not None or cfg.env.type not in ("serial", "vector"):
        return _opened(cfg, seed)
    cfg.eval.num_envs = 10
    try:
        return _opened(cfg, seed)
    except EnvError:  # The simulator may allow no more instances than training has used.
        if cfg.env.num_envs < min(10, cfg.eval.episodes):
            cfg.eval.num_envs = None
            with suppress(EnvError):
                return _opened(cfg, seed)
        raise


def _opened(cfg: Config, seed: int) -> EnvManager:
    env = make_env_manager(cfg, evaluation=True)
    with seeded_globals(seed):
        env.open()
    return env
