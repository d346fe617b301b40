"""Which env the commands play a run on, if its config does not name the one of training."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from middleware import CkptSaver, StepCollector
from pipeline import ConfigError, evaluate, train
from pipeline.envs import SerialEnvManager, VectorEnvManager
from pipeline.plots.play import record_video
from pipeline.trained.demonstrations import record_demonstrations
from tests.support.evaluation_envs import Levels
from tests.support.helpers import config, policy_for, run


def run_on(env, overrides=None):
    cfg = config("ppo", {"policy.collect.n_sample": 4} | (overrides or {}))
    run(StepCollector(cfg, policy := policy_for(cfg), env), CkptSaver(policy, cfg.run_dir))
    return cfg.run_dir


def heavy_cartpole():
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = 30.0
    return env


@pytest.mark.parametrize(
    ("factory", "difference"),
    [
        (heavy_cartpole, r"CartPoleEnv\.gravity was 30, not 9\.8"),
        (partial(gym.make, "CartPole-v1", max_episode_steps=3), "_max_episode_steps was 3, not 500"),
        (lambda: gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5), "in TimeLimit in ClipReward, not"),
    ],
)
def test_another_env_than_the_configs_is_refused_with_the_fix(factory, difference):
    run_dir = run_on(SerialEnvManager([factory]))
    record, play = partial(record_demonstrations, run_dir, "a.npz", 1, 0), partial(record_video, run_dir, "a.gif", 1, 0)
    for command in (partial(evaluate, run_dir), record, play):
        with pytest.raises(ConfigError, match=rf"by hand.*{difference}.*pass env\.id="):
            command()
    assert len(evaluate(run_dir, {"env.id": factory}, episodes=2).returns) == 2


def test_overrides_that_make_it_the_same_env_are_accepted():
    run_dir = run_on(SerialEnvManager([partial(gym.make, "CartPole-v1", max_episode_steps=3)]))
    assert evaluate(run_dir, ["env.max_episode_steps=3"]).mean_return == 3


@pytest.mark.parametrize(
    "manager",
    [
        lambda: SerialEnvManager([lambda: gym.make("CartPole-v1")] * 2),
        lambda: VectorEnvManager(gym.make_vec("CartPole-v1", 2, "sync")),
        lambda: VectorEnvManager(gym.make_vec("CartPole-v1", 2)),
    ],
    ids=["serial", "sync", "native"],
)
def test_the_configs_env_built_by_hand_is_played(manager):
    assert evaluate(run_on(manager()), ["env.max_episode_steps=3"]).mean_return == 3


def test_a_run_without_an_env_is_told_to_name_one_whose_floats_may_be_wider():
    columns = dict(observations=np.full((8, 1), 100, np.float32), actions=np.arange(8) % 4, rewards=np.ones(8))
    np.savez("levels.npz", **columns, terminals=np.ones(8, bool))
    quick = {"max_env_step": 8, "policy.learn.batch_size": 8, "fused": False, "log.progress": False}
    run_dir = train("bc", {"dataset": "levels.npz"} | quick)["run_dir"]
    with pytest.raises(ConfigError, match=r"without an env.*pass env\.id="):
        evaluate(run_dir)
    assert record_demonstrations(run_dir, "a.npz", 1, 0, overrides={"env.id": Levels})[1] == 20
