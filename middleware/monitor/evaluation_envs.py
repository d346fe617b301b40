"""Chooses the envs that `bookkeeping` evaluates on."""

from functools import partial

from middleware.monitor.training_envs import TrainingEnvs, managers_of
from pipeline import current_task
from pipeline.config.validated import Config
from pipeline.envs import EnvManager, make_env_manager
from pipeline.envs.managers.batched import BatchedEnvManager
from pipeline.kernel.errors import ConfigError, log


def evaluation_envs(cfg: Config, policy: object) -> EnvManager:
    """Build the envs that `cfg.env` describes; or if the policy collects only on hand-built ones, more like those.

    At each reset, their wrappers take the statistics that training's have then.
    """
    trained_on = managers_of(policy)
    configured = [each.settings for each in trained_on if each.settings is not None]
    for key in ("id", "kwargs", "wrappers"):
        if configured and all(each[key] != cfg.env[key] for each in configured):
            log.warning("Training has env.%s=%r, but evaluation has %r.", key, configured[0][key], cfg.env[key])
    for each in trained_on:
        _check_room_for_episodes(cfg, each)
    if trained_on and not configured and not cfg.get("self_play"):  # Self-play is scored against a fixed opponent.
        env = trained_on[0].for_evaluation(cfg.eval.max_episode_steps)
    else:
        env = make_env_manager(cfg, evaluation=True)
    env.use_statistics(partial(current_task().shared(TrainingEnvs).statistics, policy))
    return env


def _check_room_for_episodes(cfg: Config, manager: EnvManager) -> None:
    """Refuse evaluations that borrow training's envs so often that it would never see the end of a long episode."""
    if not isinstance(manager, BatchedEnvManager):
        return
    manager.open()
    env = manager.env
    least = env.num_envs * (env.max_episode_steps or 0)
    if env.allows_one_instance and cfg.eval.every < least and not env.state_dict():
        raise ConfigError(
            f"eval.every: {type(env).__name__} allows one instance in a process, so each evaluation cuts training's "
            f"episodes, and with {cfg.eval.every:,} none would last its {env.max_episode_steps:,} steps. Set it to "
            f"{10 * least:,} or so; or to 0, and use `rlpipe eval` afterwards."
        )
