"""Recurrent policies: what they learn from, and that they learn what only an RNN can."""

import numpy as np
import pytest
import torch

from middleware import StepCollector, gae_estimator
from pipeline import Batch, ConfigError, UsageError
from pipeline.envs import make_env_manager
from pipeline.policies.common.replay_batch import ReplayBatch
from pipeline.policies.common.sequences import as_sequences, sequence_errors, unrolled
from pipeline.replay import ReplayBuffer
from tests.support.helpers import config, policy_for, run
from tests.support.learning import learned, returns
from tests.support.networks import OwnQ

ECHO, LONG = "tests.support.puzzle_envs:Echo-v0", dict(delay=5)


def collected(cfg, policy, *further, steps=3):
    return run(StepCollector(cfg, policy, make_env_manager(cfg)), *further, steps=steps)


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "steps", "overrides"),
    [
        (
            "ppo",
            8000,
            {"policy.model.recurrent": "gru", "policy.collect.n_sample": 200, "policy.learn.batch_size": 200},
        ),
        (
            "dqn",
            4000,
            {"policy.model.recurrent": "lstm", "policy.collect.n_sample": 20, "replay.sampler": "prioritized"},
        ),
    ],
)
def test_a_bit_is_repeated_five_steps_later(algorithm, steps, overrides):
    policy = learned(algorithm, ECHO, LONG, steps, {"policy.model.memory_size": 16, "policy.gamma": 0.9} | overrides)
    assert np.mean(np.equal(returns(policy, ECHO, LONG, 100), 1)) > 0.95


@pytest.mark.parametrize(("kind", "max_seq_len"), [("gru", 4), ("lstm", 32)])
def test_the_ratio_before_the_first_update_is_1(kind, max_seq_len, monkeypatch):
    env = {"env.id": ECHO, "env.kwargs": LONG, "env.num_envs": 2, "policy.collect.n_sample": 26}
    cfg = config("ppo", env | {"policy.model.recurrent": kind, "policy.model.max_seq_len": max_seq_len})
    policy, ratios = policy_for(cfg), []
    with torch.no_grad():  # A fresh actor is all but uniform, whatever it remembers.
        policy.model.head.actor[-1].weight *= 300

    def loss(rows, clip_ratio):
        logp, _ = policy.distribution.log_prob_and_entropy(policy.model(rows.obs)[:-1], rows.action)
        ratios.append((logp - rows.logp).exp())
        return type(policy).loss(policy, rows, clip_ratio)

    monkeypatch.setattr(policy, "loss", loss)
    batch = collected(cfg, policy, gae_estimator(cfg, policy))[-1].train_data
    assert batch.state[0].abs().sum() > 0  # It starts within an episode.
    policy.learn(batch)
    assert ratios[0].tolist() == pytest.approx([1] * 26, abs=1e-5)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_replayed_sequences_with_burn_in_give_the_values_seen_when_acting(kind):
    rnn = {"policy.model.recurrent": kind, "policy.model.max_seq_len": 3, "policy.model.burn_in": 2}
    cfg = config(
        "dqn", rnn | {"env.id": "tests.support.toy_envs:Drift-v0", "policy.collect.n_sample": 60, "policy.nstep": 1}
    )
    policy, buffer = policy_for(cfg), ReplayBuffer.from_config(cfg)
    [ctx] = collected(cfg, policy, steps=1)
    buffer.extend(ctx.trajectories, ctx.trajectory_end_idx)
    sample = buffer.sample(40)
    rows, counted = Batch(ReplayBatch(policy, sample).columns), sample[sample.learning_mask]
    after = policy.next_state(counted.obs, counted.state)
    with torch.no_grad():
        torch.testing.assert_close(policy.model(rows.obs).amax(1), policy.value(counted.obs, counted.state))
        torch.testing.assert_close(policy.model(rows.next_obs).amax(1), policy.value(counted.next_obs, after))
    assert len(counted) < len(sample)


def test_unrolled_returns_stop_at_a_sequences_last_real_step():
    flags = dict(validity_mask=[True] * 4 + [False], learning_mask=[False] + [True] * 3 + [False])
    steps = dict(obs=[0.0, 1, 2, 3, 0], next_obs=[1.0, 2, 3, 4, 0], action=[0] * 5, reward=[100.0, 1, 2, 4, 100])
    sample = Batch(flags | steps | dict(terminated=[False] * 3 + [True, False], step_in_sequence=list(range(5))))
    rows = unrolled(as_sequences(sample), 1, 2, 0.5)
    assert (rows.reward.tolist(), rows.discount.tolist()) == ([2, 4, 4], [0.25, 0.25, 0.5])
    assert rows.terminated.tolist() == [False, True, True]
    assert [each.steps[0, 1:][each.pick].tolist() for each in (rows.obs, rows.next_obs)] == [[1, 2, 3], [3, 4, 4]]


def test_a_sequences_priority_mixes_its_largest_and_mean_error():
    errors = sequence_errors(torch.tensor([1.0, -3, 5]), torch.tensor([[False, True, True], [False, True, False]]))
    assert errors.tolist() == pytest.approx([0.9 * 3 + 0.1 * 2, 5])


def test_what_does_not_go_with_an_rnn_is_refused():
    cfg = config("dqn", {"policy.model.recurrent": "gru"})
    env, policy = make_env_manager(cfg), policy_for(cfg)
    with pytest.raises(ConfigError, match=r"policy.model.recurrent: this shapes the stock network"):
        policy_for(cfg, OwnQ(env.observation_space, env.action_space))
    with pytest.raises(UsageError, match="learns from sequences"):
        policy.learn(collected(cfg, policy)[0].trajectories)
