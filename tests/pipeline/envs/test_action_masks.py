"""Envs with `action_masks()`, as for sb3-contrib. `Strict` raises on an illegal action, and pays 5 an episode."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from middleware import StepCollector
from pipeline import evaluate
from pipeline.envs import SerialEnvManager, VectorEnvManager, make_env_manager
from pipeline.plots.play import record_video
from pipeline.trained.demonstrations import record_demonstrations
from tests.support.evaluation_envs import HERE, EndlessVector, Levels, Strict
from tests.support.helpers import config, long_case, metrics, run, trained

BRIEFLY = {"env.id": f"{HERE}:Strict", "max_env_step": 128, "eval.every": 100, "eval.episodes": 2}


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", {"env.kwargs.sizes": [3, 2], "env.wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"]}),
        ("dqn", {"env.type": "vector", "env.num_envs": 2, "env.max_episode_steps": 9}),
        long_case("ppo", {"env.type": "parallel", "env.num_envs": 2}),
    ],
    ids=str,
)
def test_training_eval_and_record_take_only_legal_actions(algorithm, overrides):
    run_dir = trained(algorithm, BRIEFLY | overrides)
    assert metrics(run_dir)[-1]["eval_value"] == evaluate(run_dir, episodes=2).mean_return == 5
    assert record_demonstrations(run_dir, "legal.npz", 2, 0, sample=True) == ([5, 5], 10)


@pytest.mark.long
def test_play_takes_only_legal_actions():
    assert record_video(trained("ppo", BRIEFLY), "legal.gif", 1, 0)[0] == [5]


@pytest.mark.parametrize(
    "manager", [lambda: SerialEnvManager([Strict]), lambda: VectorEnvManager(gym.vector.SyncVectorEnv([Strict] * 2))]
)
def test_hand_built_envs_have_their_masks_recorded(manager):
    rows = run(StepCollector(config("ppo"), None, manager()))[0].trajectories
    assert rows.action_mask.int().argmax(1).tolist() == rows.action.tolist()


def test_a_native_vector_env_gives_a_mask_for_each_env():
    rows = run(StepCollector(config("ppo"), None, VectorEnvManager(EndlessVector(2, [4], masked=True))))[0].trajectories
    assert rows.action.tolist() == (rows.obs[:, 0] % 3).tolist()


def test_masks_of_other_actions_are_named_and_left_out():
    def narrowed():
        return gym.wrappers.TransformAction(Strict(), np.int64, gym.spaces.Discrete(2))

    with pytest.warns(UserWarning, match=r"action_masks\(\) is not used"), closing(SerialEnvManager([narrowed])) as env:
        assert env.ready_info("action_mask") == [None]


class NeedsPlayer(Levels):
    def action_masks(self, player):
        raise AssertionError


class HasProperty(Levels):
    @property
    def action_masks(self):
        return np.arange(4) == self.level


class HasArray(Levels):
    action_masks = np.array([0, 1, 0, 0], bool)


class HasTable(Levels):
    action_masks = np.eye(4)


class Unasked(Levels):
    def action_masks(self):
        raise AssertionError


@pytest.mark.parametrize("build", [NeedsPlayer, HasTable])
def test_something_else_of_that_name_is_left_out(build):
    with pytest.warns(UserWarning, match=r"action_masks\(\) is not used"), closing(SerialEnvManager([build])) as env:
        assert env.ready_info("action_mask") == [None]


def test_a_property_or_an_array_is_a_mask():
    with closing(SerialEnvManager([HasProperty, HasArray])) as env:
        assert np.argmax(env.ready_info("action_mask"), 1).tolist() == [env.ready_obs[0, 0] - 100, 1]


@pytest.mark.parametrize("kind", ["serial", "vector"])
def test_an_env_is_not_asked_if_masks_are_off(kind):
    cfg = config("ppo", {"env.id": Unasked, "env.type": kind, "env.num_envs": 1, "policy.action_mask": None})
    with closing(make_env_manager(cfg)) as env:
        assert env.ready_info("action_mask") == [None]
