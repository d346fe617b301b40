"""A trained policy acts on batches, and samples."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from pipeline import UsageError
from pipeline.policies import make_policy
from pipeline.policies.adapter import note_built_from
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.team import TrainedTeam
from tests.support.helpers import config, policy_for
from tests.support.toy_envs import NESTED

BOX = spaces.Box(-1, 1, (2,))
HISTORY = {"policy.connectors.env_to_model": [{"type": "frame_stack", "frames": 3}, "previous_action_reward"]}


def untrained(observations, actions, overrides=None, algorithm="ppo"):
    return make_policy(config(algorithm, {"fused": False} | (overrides or {})), observations, actions)


def test_nested_batches_give_each_rows_action_as_a_vector_env_takes_it():
    actions = spaces.Dict(move=spaces.Tuple([BOX, spaces.Discrete(3, start=1)]), fire=spaces.MultiBinary(2))
    policy = TrainedPolicy(untrained(NESTED, actions))
    rows = [NESTED.sample() for _ in range(4)]
    for batch in (rows, concatenate(NESTED, rows, create_empty_array(NESTED, 4))):
        acted = policy.act(batch)
        assert batch_space(actions, 4).contains(acted)
        for row, action in zip(rows, iterate(batch_space(actions, 4), acted), strict=True):
            np.testing.assert_allclose(*(spaces.flatten(actions, each) for each in (action, policy.act(row))), 0, 1e-6)
        np.testing.assert_allclose(policy.value(batch), list(map(policy.value, rows)), atol=1e-5)


def test_a_list_of_tuple_observations_is_read_by_row():
    policy = TrainedPolicy(untrained(spaces.Tuple([spaces.Discrete(3)] * 2), BOX))
    expected = [policy.act((0, 1)), policy.act((2, 2))]
    np.testing.assert_allclose(policy.act([(0, 1), (2, 2)]), expected, atol=1e-6)
    np.testing.assert_allclose(policy.act((np.array([0, 2]), np.array([1, 2]))), expected, atol=1e-6)


@pytest.mark.parametrize("overrides", [{"policy.model.recurrent": "lstm"}, HISTORY], ids=["rnn", "history"])
def test_each_row_remembers_its_own_episode(overrides):
    underneath, rng = untrained(BOX, BOX, overrides), np.random.default_rng(0)
    together, alone = TrainedPolicy(underneath), [TrainedPolicy(underneath) for _ in range(3)]
    for ended in ([], [1], np.array([True, False, True]), [], []):
        obs, rewards = rng.uniform(-1, 1, (3, 2)), rng.normal(size=3)
        steps = list(zip(alone, obs, rewards, strict=True))
        values = [each.value(seen, reward=reward) for each, seen, reward in steps]
        np.testing.assert_allclose(together.value(obs, reward=rewards), values, atol=1e-5)
        actions = [each.act(seen, reward=reward) for each, seen, reward in steps]
        np.testing.assert_allclose(together.act(obs, reward=rewards), actions, atol=1e-7, rtol=1e-4)
        together.reset(ended)
        for row in np.arange(3)[ended]:
            alone[row].reset()
    with pytest.raises(UsageError, match=r"each of 3 rows, but got 1.*reset\(\)"):
        together.act(obs[0], reward=0)
    with pytest.raises(UsageError, match="last batch's 3 rows"):
        together.reset([3])
    together.reset()
    np.testing.assert_array_equal(together.act(obs[0]), TrainedPolicy(underneath).act(obs[0]))


def test_sampled_and_greedy_steps_share_the_rnn_state():
    underneath = untrained(BOX, BOX, {"policy.model.recurrent": "gru"})
    mixed, greedy, fresh = (TrainedPolicy(underneath) for _ in range(3))
    assert (mixed.act([1, 1], sample=True) != greedy.act([1, 1])).all()
    assert list(mixed.act([0, 0])) == list(greedy.act([0, 0])) != list(fresh.act([0, 0]))


@pytest.mark.parametrize("form", [np.array, list, torch.tensor])
def test_each_row_obeys_its_own_mask(form):
    policy, obs = TrainedPolicy(untrained(BOX, spaces.Discrete(3))), np.zeros((3, 2))
    for sample in (False, True):
        assert policy.act(obs, mask=form([[0, 0, 1], [1, 0, 0], [0, 1, 0]]), sample=sample).tolist() == [2, 0, 1]
    with pytest.raises(UsageError, match="a mask for each"):
        policy.act(obs, mask=form([0, 1, 1]))


def test_samples_follow_the_policys_distribution():
    underneath = untrained(BOX, spaces.Discrete(3))
    actions = TrainedPolicy(underneath).act(np.zeros((3000, 2)), mask=[[1, 0, 1]] * 3000, sample=True)
    # All logits are 0 at first, so the two allowed actions are equally likely. Three deviations are 0.027.
    assert np.bincount(actions) / 3000 == pytest.approx([0.5, 0, 0.5], abs=0.03)


def test_dqn_samples_at_its_final_epsilon(caplog):
    policy = TrainedPolicy(untrained(BOX, spaces.Discrete(2), {"policy.eps.end": 0.4}, "dqn"))
    # Half of the random actions differ from the greedy one.
    assert np.mean(policy.act(np.zeros((3000, 2)), sample=True) != policy.act([0, 0])) == pytest.approx(0.2, abs=0.03)
    assert not caplog.records


def test_a_three_method_policy_is_told_which_episodes_end():
    class Counting:
        steps = np.zeros(2, int)

        def collect(self, obs):
            self.steps = self.steps + 1
            return {"action": self.steps}

        def reset(self, env_ids):
            self.steps[env_ids] = 0

    note_built_from(counting := Counting(), config("dqn"), BOX, spaces.Discrete(9))
    policy = TrainedPolicy(counting)
    first = policy.act(np.zeros((2, 2)))
    policy.reset([1])
    assert (first.tolist(), policy.act(np.zeros((2, 2))).tolist()) == ([1, 1], [2, 1])


@pytest.mark.parametrize("algorithm", ["ippo", "mappo"])
def test_a_team_acts_on_batches_and_for_all_its_agents(algorithm):
    team = TrainedTeam(policy_for(config(algorithm, {"fused": False})))
    obs = dict(zip(["runner_0", "runner_1"], np.random.default_rng(0).uniform(0, 9, (2, 20, 3)), strict=True))
    rows = [{agent: each[row] for agent, each in obs.items()} for row in range(20)]
    for agent in obs:
        assert team.act(obs)[agent].tolist() == [team.act(row[agent], agent=agent) for row in rows]
        batch, singles = (obs, rows) if algorithm == "mappo" else (obs[agent], obs[agent])
        values = [team.value(each, agent=agent) for each in singles]
        np.testing.assert_allclose(team.value(batch, agent=agent), values, atol=1e-5)
    masks = {"runner_0": [0, 1], "runner_1": [1, 0]}
    assert team.act(rows[0], mask=masks, sample=True) == {"runner_0": 1, "runner_1": 0}
    assert set(team.act(np.zeros((40, 3)), agent="runner_0", sample=True)) == {0, 1}


def test_the_pair_that_reset_returns_is_named():
    with pytest.raises(UsageError, match="obs, info = env"):
        TrainedPolicy(untrained(BOX, BOX)).act((np.zeros(2), {}))
