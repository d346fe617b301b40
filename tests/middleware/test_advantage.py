import pytest
import torch

from middleware import EpisodeCollector, StepCollector, gae_estimator
from pipeline import UsageError
from tests.helpers import Scripted, config, counters, run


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
def test_case_3(collector):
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
