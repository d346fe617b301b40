"""The standard compositions. A recipe takes the config, and adds middleware to the started task."""

from typing import Any

from middleware import (
    CkptSaver,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    eps_greedy_handler,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
    online_logger,
    progress_bar,
    termination_checker,
    vtrace_estimator,
)
from pipeline import ConfigError, current_task
from pipeline.envs import make_env_manager
from pipeline.policies import make_policy
from pipeline.replay import ReplayBuffer

__all__ = ["bookkeeping", "impala", "off_policy", "on_policy"]


def on_policy(cfg: Any) -> None:
    _actor_critic(cfg, gae_estimator)


def impala(cfg: Any) -> None:
    _actor_critic(cfg, vtrace_estimator)


def _actor_critic(cfg: Any, estimator: type[gae_estimator]) -> None:
    task = current_task()
    policy, collector = _policy_and_collector(cfg)
    task.use(collector)
    task.use(estimator(cfg, policy))
    task.use(multistep_trainer(policy))
    bookkeeping(cfg, policy)


def off_policy(cfg: Any) -> None:
    task = current_task()
    policy, collector = _policy_and_collector(cfg)
    buffer = ReplayBuffer.from_config(cfg)
    task.defer(buffer.close)
    if "eps" in cfg.policy:
        task.use(eps_greedy_handler(cfg))
    task.use(collector)
    task.use(data_pusher(cfg, buffer))
    task.use(OffPolicyLearner(cfg, policy, buffer))
    bookkeeping(cfg, policy)


def bookkeeping(cfg: Any, policy: Any) -> None:
    """What follows the learner in every recipe: evaluate, save, log, show progress, and stop at the budget."""
    task = current_task()
    if cfg.eval.every:
        task.use(interaction_evaluator(cfg, policy, make_env_manager(cfg, evaluation=True)))
    task.use(CkptSaver(policy, cfg.run_dir, **cfg.checkpoint))
    task.use(online_logger(cfg))
    if cfg.log.progress:
        task.use(progress_bar(cfg.max_env_step))
    task.use(termination_checker(max_env_step=cfg.max_env_step))


def _policy_and_collector(cfg: Any) -> tuple[Any, StepCollector]:
    env = make_env_manager(cfg)
    policy = make_policy(cfg, env.observation_space, env.action_space)
    warm_up = cfg.policy.random_collect_size
    if warm_up > cfg.max_env_step:
        raise ConfigError(
            f"policy.random_collect_size: the warm-up of {warm_up} steps is longer than max_env_step="
            f"{cfg.max_env_step}, so the learner would never update. Raise max_env_step, or shorten the warm-up."
        )
    return policy, StepCollector(cfg, policy, env, random_collect_size=warm_up)
