"""Each part, chosen from a config, under data_pusher and OffPolicyLearner."""

import numpy as np
import pytest
import torch

from middleware import OffPolicyLearner, StepCollector, data_pusher, offpolicy_data_fetcher, trainer
from pipeline import Batch, ConfigError, UsageError, load_policy
from pipeline.data.batch import to_arrays
from pipeline.replay import ReplayBuffer
from pipeline.training import train
from tests.support.helpers import Scripted, config, counters, policy_for, run, same_tensors, trained

ONE_STEP = {"policy.nstep": 1, "policy.collect.n_sample": 16, "policy.learn.batch_size": 16, "env.num_envs": 2}
SETTINGS = [
    *({"storage": kind} for kind in ("device", "list", "lazy_stack")),
    {"storage": "lazy_stack", "sampler": "prioritized", "unit": dict(type="nstep", steps=3)},
    {"writer": dict(type="max_value", rank_key="env_data_id"), "size": 50},
    {"writer": dict(track_generations=True), "shared": True},
    *({"sampler": kind} for kind in ("without_replacement", "consuming", "prioritized")),
    *({"sampler": dict(type=kind, slice_len=4)} for kind in ("slice", "slice_without_replacement", "streaming_slice")),
    {"sampler": dict(type="prioritized_slice", num_slices=2, layout="batch_time", strict_length=False)},
    {"sampler": dict(type="slice", slice_len=4, span=True), "transforms": ["pipeline.replay:mark_slice_ends"]},
    {"unit": dict(type="sequence", length=3, burn_in=1, layout="batch_time"), "sampler": "prioritized"},
    {"prefetch": 2, "sampler": "prioritized"},
    {"members": [dict(size=20, share=0.25, sampler="prioritized")]},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_every_part_trains_from_a_config(algorithm, settings):
    cfg = config(algorithm, ONE_STEP | {"replay": settings})
    assert train(cfg)["train_iter"] >= 3
    assert not same_tensors(load_policy(cfg.run_dir).state_dict(), policy_for(cfg).model.state_dict())


@pytest.mark.parametrize("storage", ["memmap", "device", "list", "lazy_stack"])
def test_the_storage_does_not_change_the_result(storage):
    one, other = (load_policy(trained("dqn", each)).state_dict() for each in ({}, {"replay.storage": storage}))
    assert same_tensors(one, other)


@pytest.mark.parametrize("source", ["saved", "npz"])
def test_demonstrations_are_mixed_in(source):
    cfg = config("dqn", {"policy.nstep": 1, "policy.collect.n_sample": 20})
    demonstrations = ReplayBuffer(20)
    run(StepCollector(cfg, Scripted(), counters(3)), data_pusher(cfg, demonstrations))
    demonstrations.update(range(20), {"reward": np.full(20, 7.0)})
    demonstrations.save("saved")
    np.savez("demos.npz", **to_arrays(demonstrations[range(20)]))
    member = dict(load="saved") if source == "saved" else dict(storage=dict(type="tensors", source="demos.npz"))
    cfg.replay.members = [member | dict(share=0.25)]
    buffer, policy = ReplayBuffer.from_config(cfg), Scripted()
    run(
        StepCollector(cfg, policy, counters(3)),
        data_pusher(cfg, buffer),
        OffPolicyLearner(cfg, policy, buffer),
        steps=5,
    )
    assert [(batch.reward == 7).sum() for batch in policy.learned] == [16] * 3
    with pytest.raises(ConfigError, match="immutable"):
        data_pusher(cfg, buffer.members[1])


class Surprised(Scripted):
    def learn(self, batch):
        self.learned.append(batch)
        return {"td_error": -1 - batch.obs[:, 2]}


@pytest.mark.parametrize("whole", [True, False])
def test_the_learner_feeds_priorities_back_and_beta_follows_the_env_step(whole):
    settings = {"replay.sampler": dict(type="prioritized", alpha=1), "policy.learn.batch_size": 3, "policy.nstep": 1}
    cfg = config("dqn", settings | {"replay.size": 3, "policy.collect.n_sample": 3, "max_env_step": 6})
    buffer, policy = ReplayBuffer.from_config(cfg), Surprised()
    run(StepCollector(cfg, policy, counters(3)), data_pusher(cfg, buffer))

    def at_the_end(ctx):
        ctx.env_step = 6

    learner = (
        [OffPolicyLearner(cfg, policy, buffer)]
        if whole
        else [offpolicy_data_fetcher(cfg, buffer), trainer(cfg, policy)]
    )
    run(at_the_end, *learner, steps=20)
    assert buffer.priorities([0, 1, 2]).tolist() == [1, 2, 3]
    assert policy.learned[-1].priority_weight.tolist() == pytest.approx(
        (1 / (1 + policy.learned[-1].obs[:, 2])).tolist()
    )
    with pytest.raises(UsageError, match="needs each row's TD error"):
        run(OffPolicyLearner(cfg, Scripted(), buffer))


def test_two_learners_each_feed_their_own_buffer():
    cfg, middleware, buffers = config("dqn", {"replay.sampler": "prioritized", "policy.nstep": 1}), [], []
    for error in (3.0, 7.0):
        buffers.append(buffer := ReplayBuffer.from_config(cfg))
        buffer.extend({"obs": np.zeros(64)})
        policy = Scripted()
        policy.learn = lambda batch, error=error: {"td_error": np.full(len(batch), error)}
        middleware += [offpolicy_data_fetcher(cfg, buffer), trainer(cfg, policy)]
    run(*middleware)
    assert [buffer.priorities(range(64)).max() for buffer in buffers] == [3, 7]


def test_a_subclass_that_takes_only_a_size_is_built_from_a_config():
    class Named(ReplayBuffer):
        def __init__(self, size, *, seed):
            super().__init__(size, seed=seed)
            self.name = "mine"

    buffer = Named.from_config(config("dqn"))
    assert (buffer.name, buffer.unit.steps) == ("mine", 2)


def steps(policy, rows, seed=0):
    rng, size = np.random.default_rng(seed), policy.observation_space.shape[0]
    action = rng.integers(0, 2, rows) if policy.algorithm == "dqn" else rng.uniform(-1, 1, (rows, 1)).astype("f4")
    obs, next_obs = rng.normal(size=(2, rows, size)).astype("f4")
    reward = 3 * rng.normal(size=rows).astype("f4")
    return Batch(dict(obs=obs, next_obs=next_obs, action=action, reward=reward, terminated=np.ones(rows, bool)))


@pytest.mark.parametrize("fused", [True, False])
def test_dqn_weighs_each_rows_loss_and_reports_its_error(fused):
    weighted, repeated = (policy_for(config("dqn", {"fused": fused})) for _ in range(2))
    batch = steps(weighted, 4)
    q = weighted.model(batch.obs).detach()[range(4), batch.action]
    expected = repeated.learn(batch[[0, 1, 1, 1, 2, 2]])
    batch.priority_weight, batch.learning_mask = torch.tensor([0.5, 1.5, 1, 9]), torch.tensor([True, True, True, False])
    got = weighted.learn(batch)
    assert (got["loss"], got["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-5)
    np.testing.assert_allclose(got["td_error"], q - batch.reward, atol=1e-5)
    torch.testing.assert_close(weighted.optimizer.gradient, repeated.optimizer.gradient)


def test_sac_learns_nothing_from_masked_rows_and_reports_its_errors():
    def updated(hidden_seed, mask):
        policy = policy_for(config("sac"))
        batch = Batch.cat([steps(policy, 3), steps(policy, 2, hidden_seed)])
        batch.learning_mask = torch.tensor(mask)
        q = torch.stack(policy.model.critic(batch.obs, batch.action / 2)).detach().reshape(2, 5)
        np.testing.assert_allclose(policy.learn(batch)["td_error"], (q - batch.reward).abs().mean(0), atol=1e-5)
        return policy.model.state_dict()

    assert same_tensors(*(updated(seed, [True] * 3 + [False] * 2) for seed in (1, 2)))
    assert not same_tensors(*(updated(seed, [True] * 5) for seed in (1, 2)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"replay.sampler": "prioritised"}, "Did you mean 'prioritized'"),
        ({"replay.sampler.alpha": 1}, "set replay.sampler.type=prioritized or prioritized_slice"),
        ({"replay.sampler": "prioritized", "replay.sampler.alhpa": 1}, "Did you mean replay.sampler.alpha"),
        ({"replay.sampler": "prioritized", "replay.sampler.alpha": -1}, "replay.sampler.alpha: got -1"),
        ({"replay.sampler": dict(type="slice", slice_len=5)}, "Use a batch size of 65"),
        ({"replay.unit": dict(type="sequence", length=2)}, "policy.nstep"),
        ({"replay.writer": "immutable"}, "starts empty"),
        ({"replay.members": [dict(share=0.7), dict(share=0.7)]}, "add up to 1 at most"),
        ({"replay.storage": dict(type="tensors", source="none.npz")}, "can't read none.npz"),
    ],
)
def test_a_bad_replay_config_names_its_key(overrides, message):
    with pytest.raises(UsageError, match=message):
        ReplayBuffer.from_config(config("dqn", overrides))
