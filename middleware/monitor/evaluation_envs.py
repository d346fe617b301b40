"""Chooses the envs that `bookkeeping` evaluates on."""

from functools import partial

from middleware.monitor.training_envs import TrainingEnvs, managers_of
from pipeline import current_task
from pipeline.config.validated import Config
from pipeline.envs import EnvManager, make_env_manager
from pipeline.kernel.errors import log


def evaluation_envs(cfg: Config, policy: object) -> EnvManager:
    """Build the envs that `cfg.env` describes; or if the policy collects only on hand-built ones, more like those.

    At each reset, their wrappers take the statistics that training's have then.
    """
    trained_on = managers_of(policy)
    configured = [each.settings for each in trained_on if each.settings is not None]
    for key in ("id", "kwargs", "wrappers"):
        if configured and all(each[key] != cfg.env[key] for each in configured):
            log.warning("Training has env.%s=%r, but evaluation has %r.", key, configured[0][key], cfg.env[key])
    if trained_on and not configured and not cfg.get("self_play"):  # Self-play is scored against a fixed opponent.
        env = trained_on[0].for_evaluation(cfg.eval.max_episode_steps)
    else:
        env = make_env_manager(cfg, evaluation=True)
    env.use_statistics(partial(current_task().shared(TrainingEnvs).statistics, policy))
    return env
