"""Chooses the envs that `bookkeeping` evaluates on."""

from pipeline import current_task
from pipeline.config.validated import Config
from pipeline.envs import EnvManager, make_env_manager
from pipeline.kernel.declarations import policy_of, walk
from pipeline.kernel.errors import log
from pipeline.recipe_edits.supplies import training_envs


def evaluation_envs(cfg: Config, policy: object) -> EnvManager:
    """Build the envs that `cfg.env` describes; or if the policy collects only on hand-built ones, more like those."""
    steps = [list(walk(step)) for step in current_task().middleware]
    own = [part for parts in steps if any(policy_of(each) is policy for each in parts) for part in parts]
    trained_on = training_envs(own) or training_envs([part for parts in steps for part in parts])
    configured = [each.settings for each in trained_on if each.settings is not None]
    if trained_on and not configured and not cfg.get("self_play"):  # Self-play is scored against a fixed opponent.
        return trained_on[0].for_evaluation(cfg.eval.max_episode_steps)
    for key in ("id", "kwargs", "wrappers"):
        if configured and all(each[key] != cfg.env[key] for each in configured):
            log.warning("Training has env.%s=%r, but evaluation has %r.", key, configured[0][key], cfg.env[key])
    return make_env_manager(cfg, evaluation=True)
