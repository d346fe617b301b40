"""TD3 on stacked frames, composed by hand around a middleware that has a state. It made the run `script`."""

import sys

from middleware import OffPolicyLearner, StepCollector, data_pusher
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, Role, declare, load_config, task
from pipeline.envs import make_env_manager
from pipeline.policies import TD3Policy
from pipeline.replay import ReplayBuffer


@declare(role=Role.LEARNER, reads=["trajectories"], writes=["metrics"])
class RowCounter:
    rows = 0

    def __call__(self, ctx):
        self.rows += len(ctx.trajectories)
        ctx.metrics["rows"] = self.rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


stages = [dict(type="frame_stack", frames=2), "normalize_observations"]
config = dict(env=dict(id="Pendulum-v1"), policy=dict(type="td3", connectors=dict(env_to_model=stages)))
cfg = load_config(config, sys.argv[1:])
env = make_env_manager(cfg)
policy = TD3Policy(cfg, env.observation_space, env.action_space)
buffer = ReplayBuffer.from_config(cfg)

with task.start(ctx=OnlineRLContext()):
    task.use(StepCollector(cfg, policy, env, random_collect_size=cfg.policy.random_collect_size))
    task.use(RowCounter())
    task.use(data_pusher(cfg, buffer))
    task.use(OffPolicyLearner(cfg, policy, buffer))
    bookkeeping(cfg, policy)
    task.run()
