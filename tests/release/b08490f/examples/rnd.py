"""Random network distillation (Burda et al., 2019) as a reward middleware, around PPO on MountainCar-v0."""

import sys
from typing import Any

import torch
from torch import nn

from middleware import StepCollector, gae_estimator, multistep_trainer
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, Role, declare, load_config, task
from pipeline.envs import make_env_manager
from pipeline.policies import PPOPolicy

CONFIG = dict(
    max_env_step=200_000,
    env=dict(id="MountainCar-v0"),
    policy=dict(
        type="ppo",
        gae_lambda=0.98,
        learn=dict(lr=1e-3, epochs=4),
        connectors=dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"]),
    ),
    eval=dict(every=50_000),
    custom=dict(bonus=0.5),
)


@declare(role=Role.LEARNER, reads=["trajectories"], writes=["trajectories", "metrics"])
class NoveltyBonus:
    """Pays for observations on which a predictor can't yet imitate a fixed random network."""

    def __init__(self, space: Any, weight: float, seed: int) -> None:
        self.low, self.high, self.weight = torch.tensor(space.low), torch.tensor(space.high), weight
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.networks = nn.ModuleList(
                nn.Sequential(nn.Linear(len(self.low), 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(2)
            )
        self.optimizer = torch.optim.Adam(self.networks[1].parameters(), lr=3e-3)

    def __call__(self, ctx: OnlineRLContext) -> None:
        batch, (target, predictor) = ctx.trajectories, self.networks
        obs = 10 * (batch.next_obs - self.low) / (self.high - self.low) - 5
        errors = []
        for _ in range(10):
            errors.append((predictor(obs) - target(obs).detach()).square().mean(dim=1))
            self.optimizer.zero_grad()
            errors[-1].mean().backward()
            self.optimizer.step()
        novelty = errors[0].detach()
        batch.reward += self.weight * (novelty / (novelty.std() + 1e-8)).clamp(max=1.9)
        ctx.metrics["novelty"] = novelty.mean().item()

    def state_dict(self) -> dict[str, Any]:
        """With this and the next method, `rlpipe resume` restores it."""
        return {"networks": self.networks.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        self.optimizer.load_state_dict(state["optimizer"])


def main() -> None:
    cfg = load_config(CONFIG, sys.argv[1:])
    env = make_env_manager(cfg)
    policy = PPOPolicy(cfg, env.observation_space, env.action_space)

    with task.start(ctx=OnlineRLContext()):
        task.use(StepCollector(cfg, policy, env))
        task.use(NoveltyBonus(env.observation_space, cfg.custom.bonus, cfg.seed))
        task.use(gae_estimator(cfg, policy))
        task.use(multistep_trainer(policy))
        bookkeeping(cfg, policy)
        task.run()
    print(f"Run directory: {cfg.run_dir}")


if __name__ == "__main__":
    main()
