import numpy as np
import pytest
import torch

from middleware import EpisodeCollector, StepCollector, gae_estimator, vtrace_estimator
from middleware.transform.advantage import explained_variance
from pipeline import UsageError
from tests.support.helpers import Scripted, config, counters, metrics, run, trained


def advantages(value, lam, *envs, collector=StepCollector, end="terminated", then=()):
    """Reward 1 in the step from t = 3, and 0 elsewhere."""
    cfg = config(
        "ppo",
        {"policy.gamma": 0.5, "policy.gae_lambda": lam, "policy.collect": dict(n_sample=4 * len(envs), n_episode=2)},
    )
    policy = Scripted()
    policy.value = value if callable(value) else lambda obs: torch.full((len(obs),), value)
    policy.process_transition = lambda obs, output, timestep: {"reward": (obs[:, 2] == 3).float()}
    (ctx,) = run(collector(cfg, policy, counters(*envs, end=end)), *then, gae_estimator(cfg, policy))
    assert torch.equal(ctx.train_data.value_target, ctx.train_data.adv + ctx.train_data.value)
    return ctx.train_data.adv.tolist()


TERMINATED, TRUNCATED = [-0.65625, -0.625, -0.5, 0], [-0.6484375, -0.59375, -0.375, 0.5]


@pytest.mark.parametrize("collector", [StepCollector, EpisodeCollector])
def test_gae_bootstraps_at_a_truncation_and_not_at_a_termination(collector):
    assert advantages(0.0, 1, 4, 4, collector=collector) == [0.125, 0.25, 0.5, 1] * 2
    assert advantages(1.0, 0.5, 4, 4, collector=collector) == TERMINATED * 2
    assert advantages(1.0, 0.5, 4, 4, collector=collector, end="truncated") == TRUNCATED * 2


def test_a_collection_cut_bootstraps_and_does_not_leak_into_the_next_env():
    assert advantages(1.0, 0.5, 9, 4, 9) == TRUNCATED + TERMINATED + TRUNCATED


def test_truncation_bootstraps_from_the_final_observation_and_not_from_the_reset():
    # The value is t. Deltas: 0.5 * 1 - 0 and 0.5 * 2 - 1.
    assert advantages(lambda obs: obs[:, 2], 1, 2, end="truncated") == [0.5, 0, 0.5, 0]


def test_dropping_rows_without_updating_the_end_indices_is_caught():
    with pytest.raises(UsageError, match="trajectory_end_idx"):
        advantages(0.0, 1, 4, then=[lambda ctx: setattr(ctx, "trajectories", ctx.trajectories[1:])])


@pytest.mark.parametrize(
    ("value", "expected"),
    # The targets' variance is 1.25. That of the errors [0, 0, 0, 2] is 0.75, and that of [-3, -1, 1, 3] is 5.
    [([1, 2, 3, 4], 1), ([11, 12, 13, 14], 1), ([7, 7, 7, 7], 0), ([1, 2, 3, 2], 0.4), ([4, 3, 2, 1], -3)],
)
def test_explained_variance_matches_numbers_worked_by_hand(value, expected):
    assert explained_variance(np.float32(value), np.float32([1, 2, 3, 4])) == pytest.approx(expected)


def test_equal_targets_have_no_variance_to_explain():
    assert np.isnan(explained_variance(np.float32([1, 2, 3]), np.float32([0.1] * 3)))


def test_the_estimators_report_their_diagnostics():
    cfg = config("impala", {"policy.gamma": 0.0, "policy.collect.n_sample": 4, "env.num_envs": 1})
    policy = Scripted()
    policy.value = lambda obs: obs[:, 2].clamp(max=2)  # 0, 1, 2, 2, against rewards of 0, 1, 2, 3.
    policy.process_transition = lambda obs, output, timestep: {"reward": obs[:, 2]}
    policy.importance_ratio = lambda batch: np.float32([0.5, 1, 1, 2])
    (ctx,) = run(StepCollector(cfg, policy, counters(4)), gae_estimator(cfg, policy))
    assert ctx.metrics == {"explained_variance": pytest.approx(1 - 0.1875 / 1.25)}
    (ctx,) = run(StepCollector(cfg, policy, counters(4)), vtrace_estimator(cfg, policy))
    assert (ctx.metrics["vtrace_kl"], ctx.metrics["vtrace_clip_fraction"]) == pytest.approx((0.5 / 4, 1 / 4))


@pytest.mark.parametrize(("algorithm", "modules"), [("ippo", "separate"), ("mappo", "separate"), ("mappo", "shared")])
def test_each_module_of_a_team_has_its_explained_variance(algorithm, modules):
    line = metrics(trained(algorithm, {"policy.modules": modules, "max_env_step": 128}))[-1]
    beside_losses = {name.replace("value_loss", "explained_variance") for name in line if name.endswith("value_loss")}
    assert {name for name in line if name.endswith("explained_variance")} == beside_losses != set()
