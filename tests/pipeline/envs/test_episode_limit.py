"""Evaluation ends on envs that never do, and its limit is no layer of the env."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from middleware import interaction_evaluator
from pipeline.envs import AsyncEnvManager, SerialEnvManager, VectorEnvManager, make_env_manager
from pipeline.envs.episode_limit import DEFAULT_LIMIT
from pipeline.policies.random_actions import RandomPolicy
from pipeline.trained.demonstrations import record_demonstrations
from pipeline.trained.evaluation import evaluate
from pipeline.trained.run_evaluation import score_run
from tests.support.evaluation_envs import HERE, EndlessVector
from tests.support.helpers import config, long_case, run, untrained_run
from tests.support.toy_envs import Counter

pytestmark = pytest.mark.filterwarnings("ignore:An evaluation episode was cut")
endless = partial(Counter, 10**9)
OWN_LIMIT = [dict(name="gymnasium.wrappers:TimeLimit", kwargs=dict(max_episode_steps=15))]


def returns(overrides, episodes):
    cfg = config("ppo", {"eval.max_episode_steps": 10, "env.num_envs": 2} | overrides)
    with closing(make_env_manager(cfg, evaluation=True)) as env:
        return evaluate(RandomPolicy(env, 0, None), env, episodes, 0)


def test_a_native_vector_env_is_cut_and_its_short_episodes_stay_whole():
    native = {"env.id": f"{HERE}:EndlessVector-v0", "env.type": "vector"}
    with pytest.warns(UserWarning, match="cut at 10 steps"):
        assert returns(native, 4) == [10] * 4
    assert returns(native | {"env.kwargs.lengths": [7]}, 6) == [7, 7, 7, 10, 10, 10]


@pytest.mark.parametrize("kind", ["serial", "vector", long_case("parallel"), long_case("async")])
def test_every_manager_cuts_only_the_endless_episodes(kind):
    env = {"env.id": f"{HERE}:Endless", "env.type": kind, "env.per_env_kwargs": [{"length": 3}, {}]}
    assert returns(env, 6) == [3, 3, 3, 10, 10, 10]


@pytest.mark.parametrize(
    "manager",
    [
        lambda: SerialEnvManager([endless] * 2),
        lambda: AsyncEnvManager([endless] * 2, backend="threading"),
        lambda: VectorEnvManager(EndlessVector(2)),
        lambda: VectorEnvManager(gym.vector.SyncVectorEnv([endless] * 2)),
    ],
)
def test_a_manager_that_is_handed_to_the_evaluator_gets_the_limit(manager):
    cfg = config("ppo", {"eval": dict(every=1, episodes=3, max_episode_steps=10)})
    assert run(interaction_evaluator(cfg, RandomPolicy(env := manager(), 0, None), env))[0].eval_value == 10


def test_a_chosen_limit_holds_over_an_envs_own_longer_one():
    assert returns({"env.id": f"{HERE}:Endless", "env.wrappers": OWN_LIMIT}, 2) == [10, 10]
    assert max(returns({"env.id": "CartPole-v1", "env.type": "vector"}, 10)) == 10


def test_the_default_gives_way_and_warns_unless_the_config_has_set_the_envs_limit(monkeypatch, recwarn):
    assert config("ppo").eval.max_episode_steps == DEFAULT_LIMIT
    for module in ("manager", "episode_limit"):
        monkeypatch.setattr(f"pipeline.envs.{module}.DEFAULT_LIMIT", 10)
    assert returns({"env.id": f"{HERE}:Endless", "env.max_episode_steps": 15}, 2) == [15, 15]
    assert not recwarn
    assert returns({"env.id": f"{HERE}:Endless", "env.wrappers": OWN_LIMIT}, 4) == [15] * 4
    assert ["passed 10 steps" in str(each.message) for each in recwarn] == [True]


def test_a_limit_that_is_given_for_scoring_holds_over_the_runs():
    run_dir = untrained_run("ppo", {"env.id": f"{HERE}:Endless", "eval.max_episode_steps": 3})
    assert score_run(run_dir, 1, 0, overrides=["env.max_episode_steps=7"]) == [7]


def test_a_recorded_episode_that_was_cut_ends_as_truncated():
    env = {"env.id": f"{HERE}:EndlessVector-v0", "env.type": "vector", "env.kwargs.lengths": [2]}
    run_dir = untrained_run("ppo", env | {"eval.max_episode_steps": 3, "eval.num_envs": 2})
    assert record_demonstrations(run_dir, "cut.npz", 4, 0) == ([2, 2, 3, 3], 10)
    assert np.flatnonzero(np.load("cut.npz")["timeouts"]).tolist() == [6, 9]


def test_a_wrapper_finds_the_same_env_beneath_it_as_in_training():
    env = {"env.id": f"{HERE}:Levels", "env.wrappers": [f"{HERE}:ReadsItsEnv"], "env.kwargs.offset": 1000}
    assert [total // 1000 for total in returns(env, 2)] == [10, 10]
