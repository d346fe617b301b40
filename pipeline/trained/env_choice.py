"""Settles which env `rlpipe eval`, `play` and `record` run a stored policy on."""

import copy
from contextlib import closing

from pipeline.config.validated import Config
from pipeline.envs.descriptions import NATIVE_ID, LayerDescription, first_difference
from pipeline.envs.factory import make_env_manager
from pipeline.envs.statistics import EnvStatistics
from pipeline.kernel.errors import ConfigError
from pipeline.trained.env_overrides import EnvOverrides
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.stored_run import StoredRun
from pipeline.trained.team import TrainedTeam


def config_to_play(run: StoredRun, trained: TrainedPolicy | TrainedTeam, changes: EnvOverrides) -> Config:
    """Return the run's config with the overrides. Refuse it if it names no env, or not the one of training."""
    cfg = changes.applied_to(trained.adapted.cfg)
    if cfg.env.id is None:
        raise ConfigError(f"env.id: {run.path} learned from a dataset, without an env. Name one: pass env.id=...")
    if "env.max_episode_steps" in changes.keys and cfg.env.max_episode_steps:  # Or the run's own might cut sooner.
        cfg.eval.max_episode_steps = max(cfg.eval.max_episode_steps, cfg.env.max_episode_steps)
    run.register_env(cfg)
    by_hand = trained.training_envs["by_hand"]
    if by_hand is not None and "env.id" not in changes.keys and not cfg.get("self_play"):
        _check_is_the_same(by_hand, cfg, trained.adapted.cfg)
    return cfg


def statistics_of_first_env(trained: TrainedPolicy | TrainedTeam) -> EnvStatistics | None:
    """Return the statistics for a lone env, which is built with the first of `env.per_env_kwargs` if there are any."""
    statistics = trained.training_envs["statistics"]
    if statistics is None or not trained.adapted.cfg.env.per_env_kwargs:
        return statistics
    return EnvStatistics(envs=statistics["envs"][:1], observation_steps=statistics["observation_steps"])


def _check_is_the_same(by_hand: list[list[LayerDescription]], changed: Config, stored: Config) -> None:
    """Accept the config's env, with the overrides or without them, if it is built as the script's was."""
    differences = (_difference(by_hand, cfg) for cfg in ([stored] if changed.env == stored.env else [stored, changed]))
    if (difference := next(differences)) and all(differences):
        raise ConfigError(
            f"env.id: a script built this run's envs by hand, and they are not the config's {stored.env.id}: "
            f'{difference}. Name the env to play: pass env.id="module:function" with a function that builds it, '
            f"or env.id={stored.env.id} for the config's."
        )


def _difference(by_hand: list[list[LayerDescription]], cfg: Config) -> str | None:
    if not by_hand:
        return "they had not been started yet"
    cfg = copy.deepcopy(cfg)
    cfg.eval.num_envs = 1
    if any(layers and layers[0][1].get(NATIVE_ID) == cfg.env.id.rpartition(":")[2] for layers in by_hand):
        cfg.env.type = "vector"
    with closing(make_env_manager(cfg, evaluation=True)) as env:
        env.is_described = True
        env.open()
        own = env.descriptions or []
    unmatched = [each for each in by_hand if all(first_difference(each, other) for other in own)]
    return first_difference(unmatched[0], own[0]) if unmatched else None
