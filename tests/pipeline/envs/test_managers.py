import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from pipeline import ConfigError, UsageError, task
from pipeline.data import spaces as rows
from pipeline.envs import SerialEnvManager, make_env_manager
from tests.support.helpers import config, counters
from tests.support.toy_envs import NESTED, Counter


def test_a_step_holds_the_final_observation_and_ready_obs_the_next_first():
    env = counters(1, 2, end="truncated")
    first = env.ready_obs
    timestep = env.step([0, 1])
    assert first.tolist() == [[0, 0, 0], [1, 0, 0]]
    assert timestep.obs.tolist() == [[0, 0, 1], [1, 0, 1]]
    assert env.ready_obs.tolist() == [[0, 1, 0], [1, 0, 1]]
    assert (timestep.terminated.tolist(), timestep.truncated.tolist()) == ([False, False], [True, False])
    assert (timestep.env_id.tolist(), timestep.reward.tolist(), list(timestep.info)) == ([0, 1], [1, 1], [{"t": 1}] * 2)
    assert list(env.step([0, 1]).finished) == [(0, 1.0, 1), (1, 2.0, 2)]


def test_envs_launch_on_first_use_and_the_task_closes_them_after_an_error():
    built = []
    env = SerialEnvManager([lambda: built.append(Counter()) or built[-1]] * 2)
    assert env.action_space == spaces.Discrete(2)
    assert env.closed
    assert [each.is_closed for each in built] == [True]
    with pytest.raises(ZeroDivisionError), task.start():
        task.use(lambda ctx: env.step([0, 0]) and 1 / 0).run()
    assert env.closed
    assert [each.is_closed for each in built] == [True] * 3


def test_env_i_is_seeded_with_seed_plus_i_once():
    env = SerialEnvManager([lambda: gym.make("CartPole-v1")] * 2)
    env.seed(10)
    expected = [gym.make("CartPole-v1").reset(seed=seed)[0].tolist() for seed in (10, 11)]
    assert env.ready_obs.tolist() == expected
    env.reset()
    assert env.ready_obs.tolist() != expected


@pytest.mark.parametrize(("actions", "message"), [([0], r"shape \(2,\)"), ([[0], [1]], "shape"), ([0.5, 1], "whole")])
def test_actions_that_do_not_fit_are_refused(actions, message):
    with pytest.raises(UsageError, match=message):
        counters(3, 3).step(np.array(actions))


def test_one_env_instance_for_several_slots_is_refused():
    shared = Counter()
    with pytest.raises(UsageError, match="in use"):
        SerialEnvManager([lambda: shared] * 2).launch()
    with pytest.raises(UsageError, match="functions that build envs"):
        SerialEnvManager([shared])


def test_members_of_a_nested_space_survive_the_round_trip():
    NESTED.seed(0)
    members = [NESTED.sample() for _ in range(3)]
    tree = rows.allocate(NESTED, 3)
    for row, member in enumerate(members):
        rows.write_row(NESTED, tree, row, member)
    np.testing.assert_equal(rows.split_rows(NESTED, rows.conform(NESTED, tree, 3)), members)
    assert all(map(NESTED.contains, rows.split_rows(NESTED, rows.example_rows(NESTED, 2))))
    assert rows.from_plain(rows.to_plain(NESTED)) == NESTED


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.id": "Cartpole-v1"}, r"env\.id.*Did you mean 'CartPole-v1'"),
        ({"env.id": "tests.support.toy_envs:Countr-v0"}, "Did you mean 'tests.support.toy_envs:Counter-v0'"),
        ({"env.id": "no_such_module:A-v0"}, r"env\.id: can't import 'no_such_module'"),
        ({"env.kwargs.gravty": 1}, r"env\.kwargs.*gravty"),
    ],
)
def test_an_env_that_cannot_be_made_is_a_config_error(overrides, message):
    with pytest.raises(ConfigError, match=message):
        make_env_manager(config("ppo", overrides)).launch()
