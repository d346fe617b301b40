"""Which envs `bookkeeping` evaluates on."""

import threading
from functools import partial

import gymnasium as gym
import pytest

from middleware import StepCollector
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, UsageError, task
from pipeline.envs import AsyncEnvManager, ParallelEnvManager, SerialEnvManager, VectorEnvManager, make_env_manager
from pipeline.policies import make_policy
from tests.support.helpers import config, long_case

# CartPole can't fall in three steps, so every return is 3. The config's CartPole lasts 8 or more.
three_steps = partial(gym.make, "CartPole-v1", max_episode_steps=3)


def after_two_iterations(env, overrides=None):
    cfg = config("ppo", {"eval.every": 1, "eval.episodes": 2, "policy.collect.n_sample": 4} | (overrides or {}))
    with task.start(ctx=OnlineRLContext()):
        policy = make_policy(cfg, env.observation_space, env.action_space)
        task.use(StepCollector(cfg, policy, env))
        bookkeeping(cfg, policy)
        task.run(2)
        return task.ctx


@pytest.mark.parametrize(
    "manager",
    [
        lambda: SerialEnvManager([three_steps] * 2),
        lambda: AsyncEnvManager([three_steps] * 2, backend="threading"),
        lambda: VectorEnvManager(lambda: gym.vector.SyncVectorEnv([three_steps] * 2)),
        lambda: VectorEnvManager(gym.vector.SyncVectorEnv([three_steps] * 2)),
        long_case(lambda: VectorEnvManager(gym.vector.AsyncVectorEnv([three_steps] * 2))),
        long_case(lambda: ParallelEnvManager([three_steps])),
    ],
    ids=["serial", "async", "vector", "vector instance", "async vector instance", "parallel"],
)
def test_a_hand_built_env_is_the_one_that_is_evaluated_on(manager):
    assert after_two_iterations(manager()).eval_value == 3


def test_evaluation_does_not_step_the_one_env_that_a_factory_hands_out():
    env = three_steps()
    ctx = after_two_iterations(SerialEnvManager([lambda: env]))
    # Episodes end at steps 3 and 6, so the second batch, steps 5 to 8, has an end in its second row.
    assert (ctx.eval_value, ctx.trajectories.done.tolist()) == (3, [False, True, False, False])


def test_an_env_that_can_be_neither_built_again_nor_copied_is_refused():
    env = three_steps()
    env.lock = threading.Lock()
    with pytest.raises(UsageError, match="a function that builds a new env each time"):
        after_two_iterations(SerialEnvManager([lambda: env]))


def test_a_hand_built_env_without_a_time_limit_is_cut_in_evaluation():
    env = SerialEnvManager([lambda: three_steps().unwrapped])
    with pytest.warns(UserWarning, match="cut at 2 steps"):
        assert after_two_iterations(env, {"eval.max_episode_steps": 2}).eval_value == 2


def test_envs_from_another_config_are_named(caplog):
    after_two_iterations(make_env_manager(config("ppo", {"env.kwargs.max_episode_steps": 3})))
    assert "Training has env.kwargs={'max_episode_steps': 3}, but evaluation has {}." in caplog.messages
