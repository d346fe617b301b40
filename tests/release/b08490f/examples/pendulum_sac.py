"""SAC, composed by hand. Takes overrides: python examples/pendulum_sac.py max_env_step=5000"""

import sys

from middleware import OffPolicyLearner, StepCollector, data_pusher
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, load_config, task
from pipeline.envs import make_env_manager
from pipeline.policies import SACPolicy
from pipeline.replay import ReplayBuffer


def main() -> None:
    cfg = load_config("pendulum_sac", sys.argv[1:])
    env = make_env_manager(cfg)
    policy = SACPolicy(cfg, env.observation_space, env.action_space)
    buffer = ReplayBuffer.from_config(cfg)

    with task.start(ctx=OnlineRLContext()):
        task.use(StepCollector(cfg, policy, env, random_collect_size=cfg.policy.random_collect_size))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy, buffer))
        bookkeeping(cfg, policy)  # The five lines that end the other two scripts.
        task.run()
    print(f"Run directory: {cfg.run_dir}")


if __name__ == "__main__":
    main()
