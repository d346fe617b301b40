"""Three middleware of your own around PPO: one inside the stepping loop, one on the batch, and a generator."""

import sys
import time
from collections.abc import Iterator

import numpy as np

from middleware import StepCollector, gae_estimator, multistep_trainer
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, Role, declare, load_config, task
from pipeline.envs import make_env_manager
from pipeline.policies import PPOPolicy

POSITION, ANGLE = 0, 2


@declare(role=Role.COLLECTOR, reads=["obs", "action"], writes=["action"])
def catch_the_pole(ctx: OnlineRLContext) -> None:
    """Overrule the policy when the pole is about to fall: push the cart under it."""
    angle = ctx.obs[:, ANGLE]
    ctx.action = np.where(np.abs(angle) > 0.18, angle > 0, ctx.action)


@declare(role=Role.LEARNER, reads=["trajectories"], writes=["trajectories"])
def prefer_the_centre(ctx: OnlineRLContext) -> None:
    """Shape the reward that the learner sees. Logged returns stay the env's own."""
    batch = ctx.trajectories
    batch.reward -= 0.1 * batch.next_obs[:, POSITION].abs()


@declare(role=Role.LEARNER, writes=["metrics"])
def time_what_follows(ctx: OnlineRLContext) -> Iterator[None]:
    """The half after `yield` runs once the later middleware are done."""
    began = time.perf_counter()
    yield
    ctx.metrics["learn_seconds"] = time.perf_counter() - began


def main() -> None:
    cfg = load_config("cartpole_ppo", sys.argv[1:])
    env = make_env_manager(cfg)
    policy = PPOPolicy(cfg, env.observation_space, env.action_space)

    with task.start(ctx=OnlineRLContext()):
        task.use(StepCollector(cfg, policy, env, between=[catch_the_pole]))
        task.use(prefer_the_centre)
        task.use(time_what_follows)
        task.use(gae_estimator(cfg, policy))
        task.use(multistep_trainer(policy))
        bookkeeping(cfg, policy)
        task.run()
    print(f"Run directory: {cfg.run_dir}")


if __name__ == "__main__":
    main()
