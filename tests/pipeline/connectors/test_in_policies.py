"""Connectors as the route that collectors, learners, evaluation and loaded policies take."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from middleware import CkptSaver, OffPolicyLearner, StepCollector, data_pusher, gae_estimator, multistep_trainer
from pipeline import Batch, UsageError, load_policy, load_policy_state
from pipeline.connectors import (
    Connector,
    Connectors,
    Flatten,
    FrameStack,
    NormalizeObservations,
    NormalizeRewards,
    PreviousActionReward,
    TimeAxis,
)
from pipeline.envs import AsyncEnvManager, SerialEnvManager, make_env_manager
from pipeline.policies import make_policy
from pipeline.replay import ReplayBuffer
from pipeline.trained.evaluation import evaluate
from pipeline.trained.run_evaluation import score_run
from tests.support.helpers import config, counters, policy_for, run, trained
from tests.support.toy_envs import Counter

NORMALIZED = {
    "policy.connectors.env_to_model": ["normalize_observations"],
    "policy.connectors.learner": ["normalize_rewards"],
}


class FirstTwo(Connector):
    def adapt(self, observation_space, action_space):
        return spaces.Box(-9, 9, (2,)), action_space

    def __call__(self, batch):
        return {"obs": batch.obs[:, :2]}


class Flipped(Connector):
    def __call__(self, batch):
        batch.action = 1 - batch.action

    inverse = __call__


def negated(batch):
    batch.obs.neg_()


def names(pipeline):
    return [stage.name for stage in pipeline.stages][2:]


def test_edits_propagate_spaces_to_the_model():
    connectors = Connectors([FrameStack(3)])
    route = connectors.env_to_model
    route.insert_before(FrameStack, FirstTwo())
    route.insert_after("frame_stack", PreviousActionReward(actions=2))
    route.append(negated)
    route.remove("Float32")
    assert names(route) == ["FirstTwo", "FrameStack", "PreviousActionReward", "Flatten", "NumpyToTensor", "negated"]
    policy = policy_for(config("dqn"), connectors=connectors)
    assert connectors.recorded_space["obs"].shape == (3, 2)
    assert policy.model.layers[0].in_features == 3 * 2 + 2 * 2 + 1
    with pytest.raises(UsageError, match="no stage TimeAxis"):
        route.remove(TimeAxis)


def test_after_the_build_only_edits_that_fit_the_model_are_taken():
    policy = policy_for(config("dqn", NORMALIZED))
    route, obs = policy.connectors.env_to_model, np.array([[1, 2, 3, 4], [3, 4, 5, 6]], np.float32)
    route[NormalizeObservations].update(Batch({"obs": obs}))
    for stage in (FirstTwo(), FrameStack(1)):
        with pytest.raises(UsageError, match="Edit the Connectors first"):
            route.prepend(stage)
    route.insert_before(Flatten, negated)
    assert route.array("obs", obs).tolist() == [[1] * 4, [-1] * 4]
    assert policy.connectors.learner.array("next_obs", obs).tolist() == [[1] * 4, [-1] * 4]


def test_without_the_default_stages_nothing_is_scaled():
    policy = policy_for(config("sac", {"policy.connectors.defaults": ["env_to_model"]}))
    policy.model.actor.register_forward_hook(lambda module, inputs, outputs: (outputs[0] + 99, outputs[1]))
    assert policy.greedy(np.zeros((1, 3), np.float32)).action.item() == 1  # Of Pendulum's 2.
    assert (policy.connectors.model_to_env.stages, len(policy.connectors.learner.stages)) == ((), 1)


@pytest.mark.parametrize("fused", [True, False])
def test_a_users_stages_are_applied_in_acting_and_in_learning(fused):
    cfg, seen = config("dqn", {"fused": fused, "policy.eps": 0, "policy.collect.n_sample": 64}), []
    env = counters(5)
    connectors = Connectors([negated], [Flipped()])
    connectors.learner.append(seen.append)
    policy = make_policy(cfg, env.observation_space, env.action_space, connectors=connectors)
    buffer, batch = ReplayBuffer.from_config(cfg), run(StepCollector(cfg, policy, env))[0].trajectories
    assert torch.equal(batch.action, 1 - policy.model(-batch.obs).argmax(1))
    assert batch.obs.min() == 0
    buffer.extend(batch)
    expected = {(*obs.tolist(), action.item()) for obs, action in zip(-batch.obs, 1 - batch.action, strict=True)}
    run(OffPolicyLearner(cfg, policy, buffer))
    assert expected.issuperset((*row.obs.tolist(), row.action.item()) for row in seen[0])
    assert policy.fused == fused


@pytest.mark.parametrize("manager", [SerialEnvManager, partial(AsyncEnvManager, backend="threading", max_get=1)])
def test_stacks_and_previous_steps_follow_each_envs_episode(manager):
    env = manager([partial(Counter, length, "truncated", env_id) for env_id, length in enumerate((2, 5))])
    cfg, connectors = config("dqn", {"policy.collect.n_sample": 7}), Connectors([FrameStack(3), PreviousActionReward()])
    policy = make_policy(cfg, env.observation_space, env.action_space, connectors=connectors)
    contexts = run(StepCollector(cfg, policy, env, random_collect_size=5), steps=5)
    action_before = {}
    for row in (row for ctx in contexts for row in ctx.trajectories):
        env_id, episode, t = row.obs.obs[-1].tolist()
        for obs, now in ((row.obs, t), (row.next_obs, t + 1)):
            assert obs.obs.tolist() == [[env_id, episode, max(0, now - age)] for age in (2, 1, 0)]
            assert obs.prev_reward.tolist() == [now > 0]
        assert row.obs.prev_action.tolist() == action_before.get((env_id, episode), [[0, 0]])
        action_before[env_id, episode] = [[row.action == 0, row.action == 1]]
        assert row.next_obs.prev_action.tolist() == action_before[env_id, episode]
    assert len(action_before) > 4


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_frame_stack_shows_the_past_and_survives_loading(algorithm):
    stack = {"policy.connectors.env_to_model": [dict(type="frame_stack", frames=2)], "policy.learn.lr": 1e-2}
    run_dir = trained(algorithm, stack | {"env.id": "tests.support.toy_envs:Recall-v0", "max_env_step": 3000})
    assert score_run(run_dir, 20, seed=0) == [1] * 20
    policy = load_policy(run_dir)
    for bit in (0, 1, 1, 0):
        policy.reset()
        policy.act([2 * bit - 1])
        value = policy.value([0])
        assert (policy.act([0]), policy.value([0])) == (bit, value)


def test_a_loaded_policy_asks_for_the_rewards_that_it_was_shown():
    policy = load_policy(trained("sac", {"policy.connectors.env_to_model": ["previous_action_reward"]}))
    first = policy.act(np.zeros(3))
    with pytest.raises(UsageError, match="Pass reward="):
        policy.act(np.ones(3))
    shown = dict(obs=np.ones((1, 3)), prev_action=first[None, None], prev_reward=np.full((1, 1), -3))
    assert policy.act(np.ones(3), reward=-3) == policy.policy.greedy(shown).action.numpy()


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_statistics_are_saved_and_evaluation_leaves_them_alone(algorithm):
    settings = {
        "env.id": "tests.support.toy_envs:FarOff-v0",
        "env.kwargs.continuous": algorithm == "sac",
        "policy.learn.lr": 1e-2,
    }
    cfg = config(algorithm, NORMALIZED | settings | {"policy.collect.n_sample": 64})
    policy, env = policy_for(cfg), make_env_manager(cfg)
    if algorithm == "ppo":
        learner = [gae_estimator(cfg, policy), multistep_trainer(policy)]
    else:
        cfg.policy.learn.update_per_collect = 10
        learner = [data_pusher(cfg, buffer := ReplayBuffer.from_config(cfg)), OffPolicyLearner(cfg, policy, buffer)]
    run(StepCollector(cfg, policy, env), *learner, CkptSaver(policy, "run"), steps=30)
    moments = policy.connectors.env_to_model[NormalizeObservations].moments[""]
    assert moments.count == policy.connectors.learner[NormalizeRewards].moments.count == 30 * 64
    assert [*moments.mean, *moments.variance**0.5] == pytest.approx([1000, 1000, 50, 50], abs=5)

    assert np.mean(evaluate(policy, make_env_manager(cfg, evaluation=True), 50, seed=0)) > 85
    np.testing.assert_equal(policy.connectors.state_dict(), load_policy_state("run")["connectors"])
    loaded, raw = load_policy("run"), np.random.default_rng(0).normal(1000, 50, (20, 2)).astype(np.float32)
    np.testing.assert_allclose([loaded.act(each) for each in raw], policy.greedy(raw).action, atol=1e-4)
    np.testing.assert_allclose([loaded.value(each) for each in raw], policy.value(raw), rtol=1e-3, atol=1e-3)
    assert loaded.value([1060, 1000]) == pytest.approx(100, abs=25)  # In the env's reward units.
    assert (
        loaded.state_dict()["connectors.env_to_model.NormalizeObservations.obs.mean"].tolist() == moments.mean.tolist()
    )


def test_your_own_stages_load_by_name_or_are_asked_for():
    obs = np.array([0.1, 0.5, -0.1, 1], np.float32)
    named = policy_for(config("dqn", {"policy.connectors.env_to_model": [f"{__name__}:negated"]}))
    passed = policy_for(config("dqn"), connectors=Connectors([negated], learner=[print]))
    run(CkptSaver(named, "named"), CkptSaver(passed, "passed"))
    with pytest.raises(UsageError, match="connectors=\\.\\.\\."):
        load_policy("passed")
    expected = policy_for(config("dqn")).value(-obs[None]).item()
    for loaded in (load_policy("named"), load_policy("passed", connectors=Connectors([negated]))):
        assert loaded.value(obs) == pytest.approx(expected)


def test_values_stay_in_reward_units_when_only_the_acting_stages_are_passed():
    run_dir = trained("ppo", {"policy.connectors.learner": ["normalize_rewards"]})
    assert load_policy(run_dir, connectors=Connectors()).value(np.ones(4)) == load_policy(run_dir).value(np.ones(4))


def test_ppo_refuses_a_reward_edit_that_would_come_too_late():
    def clipped(batch):
        batch.reward.clamp_(max=0.5)

    cfg = config("ppo")
    policy = policy_for(cfg, connectors=Connectors(learner=[clipped]))
    with pytest.raises(UsageError, match="before gae_estimator"):
        run(StepCollector(cfg, policy, make_env_manager(cfg)), gae_estimator(cfg, policy), multistep_trainer(policy))


@pytest.mark.parametrize(
    ("route", "stages", "message"),
    [
        ("env_to_model", ["normalise_observations"], "Did you mean 'normalize_observations'"),
        ("env_to_model", [dict(type="frame_stack", k=2)], "can't build frame_stack"),
        ("env_to_model", [dict(frames=2)], 'a dict with "type"'),
        ("env_to_model", ["normalize_observations", "frame_stack"], "Put NormalizeObservations after it"),
        ("env_to_model", ["normalize_rewards"], "belongs in learner"),
        ("learner", ["normalize_observations"], "belongs in env_to_model"),
        ("learner", ["time_axis"], "learns from single steps"),
    ],
)
def test_a_bad_connector_config_is_explained(route, stages, message):
    with pytest.raises(UsageError, match=message):
        policy_for(config("dqn", {f"policy.connectors.{route}": stages}))


def test_a_stage_that_changes_shapes_must_say_so():
    with pytest.raises(UsageError, match="returns the new spaces"):
        policy_for(config("dqn"), connectors=Connectors([lambda batch: {"obs": batch.obs[:, :2]}]))
