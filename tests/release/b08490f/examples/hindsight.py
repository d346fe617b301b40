"""Hindsight replay over an EpisodeCollector. Takes overrides: python examples/hindsight.py env.kwargs.bits=8"""

import sys

from middleware import EpisodeCollector, OffPolicyLearner, data_pusher, eps_greedy_handler, hindsight_relabeler
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, load_config, task
from pipeline.envs import make_env_manager
from pipeline.policies import DQNPolicy
from pipeline.replay import ReplayBuffer


def main() -> None:
    cfg = load_config("bitflip_her", ["policy.learn.update_per_collect=24", *sys.argv[1:]])
    env = make_env_manager(cfg)
    policy = DQNPolicy(cfg, env.observation_space, env.action_space)
    buffer = ReplayBuffer.from_config(cfg)

    with task.start(ctx=OnlineRLContext()):
        task.use(eps_greedy_handler(cfg))
        task.use(EpisodeCollector(cfg, policy, env))
        task.use(hindsight_relabeler(cfg, env))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy, buffer))
        bookkeeping(cfg, policy)
        task.run()
    print(f"Run directory: {cfg.run_dir}")


if __name__ == "__main__":
    main()
