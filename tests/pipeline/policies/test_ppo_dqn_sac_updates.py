"""The losses, exploration and schedules of PPO, DQN and SAC, against numbers worked out by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from middleware import StepCollector, gae_estimator, multistep_trainer
from pipeline import Batch
from pipeline.envs import make_env_manager
from pipeline.policies import DQNPolicy, PPOPolicy, SACPolicy
from tests.support.helpers import config, policy_for, run
from tests.support.networks import OBS, Scale


@pytest.mark.parametrize(("double", "truncated_loss"), [(True, 3.0), (False, 1.5)])
def test_dqns_loss_bootstraps_from_the_target_network_unless_terminated(double, truncated_loss):
    policy = DQNPolicy(config("dqn", {"policy.gamma": 0.5, "policy.double": double}), OBS, spaces.Discrete(2), Scale())
    policy.target_model.weight.copy_(torch.tensor([4.0, 0.5]))
    # Online picks action 1, which the target values at 1; the target's own best is 4. Q is 6 and 1.5.
    # Errors: 6 - (2 + 0.5 * 1) = 3.5 or 6 - (2 + 0.5 * 4) = 2, and for the terminal row -0.5.
    batch = Batch(
        {
            "obs": [[6.0, 0], [0, 1.5]],
            "action": [0, 1],
            "reward": [2.0, 2],
            "next_obs": [[1.0, 2], [1, 2]],
            "terminated": [False, True],
            "truncated": [True, False],
        }
    )
    assert policy.learn(batch)["loss"] == pytest.approx((truncated_loss + 0.125) / 2)


def test_ppos_loss_clips_the_ratio_and_adds_the_value_loss_and_entropy_bonus():
    overrides = {"policy.learn.normalize_advantage": False, "policy.learn.entropy_weight": 0.1}
    policy = PPOPolicy(config("ppo", overrides), OBS, spaces.Discrete(2), Scale(with_value=True))
    # Each action now has probability 0.5, so the ratios are 2, 2, 0.625, 0.625.
    rows = Batch(
        {
            "obs": torch.ones(4, 2),
            "action": [0] * 4,
            "logp": torch.tensor([0.25, 0.25, 0.8, 0.8]).log(),
            "adv": [1.0, -1, 1, -1],
            "value_target": [3.0, 1, 1, 1],
        }
    )
    loss, metrics = policy.loss(rows, clip_ratio=0.2)
    policy_loss = -(1.2 - 2 + 0.625 - 0.8) / 4
    assert loss.item() == pytest.approx(policy_loss + 0.5 * 1 - 0.1 * math.log(2))
    assert metrics["clip_fraction"] == 1


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("replace", [False, True])
def test_ppos_ratio_starts_at_1_also_for_clipped_or_replaced_actions(env, replace):
    cfg = config(
        "ppo",
        {"env.id": env, "policy.learn.batch_size": 128, "policy.learn.lr": 0.01, "policy.model.log_std_init": 0.5},
    )
    policy = policy_for(cfg)
    between = [lambda ctx: setattr(ctx, "action", np.ones_like(ctx.action))] * replace
    collector = StepCollector(cfg, policy, make_env_manager(cfg), between=between)
    (ctx,) = run(collector, gae_estimator(cfg, policy), multistep_trainer(policy))
    assert abs(ctx.train_output[0]["approx_kl"]) < 1e-7 < ctx.train_output[1]["approx_kl"]
    if env == "Pendulum-v1":
        expected = torch.full((128, 1), 0.5) if replace else ctx.train_data.unclipped_action
        assert torch.equal(policy.training_rows(ctx.train_data).action, expected)
        assert ctx.train_data.action.abs().max() <= 2 < 2 * ctx.train_data.unclipped_action.abs().max()


def test_sac_takes_the_lower_critic_and_moves_alpha_toward_the_target_entropy():
    def policy_with_constant_critics(overrides):
        cfg = config("sac", {"policy.gamma": 0.5} | overrides)
        policy = SACPolicy(cfg, OBS, spaces.Box(-1, 1, (1,), np.float32))
        for critic in (policy.model.critic, policy.target_critic):
            for member, value in zip(critic.members, (6.0, 4.0), strict=True):
                member[-1].weight.data.zero_(), member[-1].bias.data.fill_(value)
        return policy

    batch = Batch(
        {
            "obs": torch.zeros(2, 2),
            "action": torch.zeros(2, 1),
            "reward": [1.0, 1],
            "next_obs": torch.zeros(2, 2),
            "terminated": [False, True],
        }
    )
    # The targets are 1 + 0.5 * 4 = 3 and 1.
    metrics = policy_with_constant_critics({"policy.learn.alpha": 0}).learn(batch)
    assert metrics["critic_loss"] == pytest.approx(0.5 * ((9 + 25) / 2 + (1 + 9) / 2))
    for target_entropy, rises in [(5, True), (-5, False)]:
        policy = policy_with_constant_critics({"policy.learn.target_entropy": target_entropy})
        assert (policy.learn(batch)["alpha"] < policy.learn(batch)["alpha"]) == rises


def test_epsilon_greedy_explores_uniformly_at_its_rate():
    policy = DQNPolicy(config("dqn"), OBS, spaces.Discrete(2), Scale())
    obs = torch.tensor([[0.0, 1.0]]).repeat(20_000, 1)
    shares = [policy.collect(obs, eps=eps).action.float().mean().item() for eps in (0, 0.4, 1)]
    assert shares == pytest.approx([1, 0.8, 0.5], abs=0.01)


def test_lr_and_clip_ratio_follow_the_env_step():
    schedules = {
        "policy.learn.lr": {"start": 0.01, "steps": 512},
        "policy.learn.clip_ratio": {"start": 0.4, "steps": 256},
    }
    cfg = config("ppo", schedules)
    policy, seen = policy_for(cfg), []
    stock_loss = policy.loss
    policy.loss = lambda rows, clip: seen.append((policy.optimizer.lr, clip)) or stock_loss(rows, clip)
    run(
        StepCollector(cfg, policy, make_env_manager(cfg)),
        gae_estimator(cfg, policy),
        multistep_trainer(policy),
        steps=3,
    )
    np.testing.assert_allclose(seen[::4], [(0.01, 0.4), (0.0075, 0.2), (0.005, 0)])


def test_a_custom_loss_may_report_numpy_scalars_integers_and_parameters():
    class Mine(PPOPolicy):
        def loss(self, rows, clip_ratio):
            extra = {"numpy": np.float64(0.5), "count": torch.tensor(2**40 + 1), "log_std": self.model.log_std[0]}
            return self.model.log_std.sum(), extra

    box = spaces.Box(-1, 1, (1,))
    policy = Mine(config("ppo", {"policy.learn.lr": 0.1}), box, box)
    rows = {name: torch.zeros(4, 1) for name in ("obs", "action")} | {
        "adv": torch.ones(4),
        "value_target": torch.ones(4),
    }
    first, second = policy.learn(Batch(rows))
    assert (first["numpy"], first["count"]) == (0.5, 2**40 + 1)
    assert (first["log_std"], second["log_std"]) == pytest.approx((-0.1, -0.2), abs=1e-4)  # After each step.
