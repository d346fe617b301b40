"""Each kind of manager as a config builds it, native vector envs included."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

from middleware import PPOFStepCollector, StepCollector
from pipeline import ConfigError, UsageError
from pipeline.envs import EnvError, SerialEnvManager, VectorEnvManager, make_env_manager
from pipeline.trained.evaluation import evaluate
from tests.support.helpers import Scripted, config, long_case, metrics, run, trained
from tests.support.managers import lanes
from tests.support.toy_envs import Chatty, Counter

KINDS = ["serial", "parallel", "async", "vector"]


def manager(**settings):
    return make_env_manager(config("dqn", {"env": settings}))


def random_steps(env, count, steps=1):
    return run(StepCollector(config("dqn", {"policy.collect.n_sample": count}), None, env), steps=steps)


@pytest.mark.parametrize("kind", KINDS)
def test_wrappers_step_limits_and_per_env_kwargs(kind):
    wrappers = [
        dict(name="gymnasium.wrappers:ClipReward", kwargs=dict(max_reward=0.5)),
        "gymnasium.wrappers:TimeAwareObservation",
    ]
    own = [dict(env_id=7, length=2), {}]
    cfg = config(
        "dqn",
        {
            "env": dict(
                id="tests.support.toy_envs:Counter-v0",
                type=kind,
                num_envs=2,
                kwargs=dict(length=9),
                per_env_kwargs=own,
                max_episode_steps=3,
                wrappers=wrappers,
            )
        },
    )
    with closing(make_env_manager(cfg, evaluation=True)) as env:
        assert evaluate(Scripted(), env, 2, seed=0) == [1, 1.5]
    rows = lanes(run(PPOFStepCollector(0, Scripted(), make_env_manager(cfg), 400)))
    assert [(row.obs.tolist(), row.terminated) for row in rows[0][:2]] == [([7, 0, 0, 0], False), ([7, 0, 1, 1], True)]
    assert [(row.obs[2], row.truncated, row.terminated) for row in rows[1][2:4]] == [
        (2, True, False),
        (0, False, False),
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", ["ppo", long_case("dqn"), long_case("sac")])
def test_every_algorithm_trains_and_evaluates(kind, algorithm):
    overrides = {"env.type": kind, "env.num_envs": 2, "eval.every": 10**6, "eval.episodes": 2}
    last = metrics(trained(algorithm, overrides | ({"env.backend": "threading"} if kind == "async" else {})))[-1]
    assert last["train_iter"] > 0
    assert last["eval_value"] != 0


def test_gymnasiums_own_vector_cartpole_with_a_vector_wrapper():
    wrapper = dict(name="gymnasium.wrappers.vector:ClipReward", kwargs=dict(max_reward=0.5))
    env = manager(id="CartPole-v1", type="vector", num_envs=16, max_episode_steps=15, wrappers=[wrapper])
    env.set_attr("force_mag", 12.0)
    assert env.get_attr("force_mag") == [12] * 16
    assert env.get_attr("prev_done")[0].shape == (16,), "it is the native implementation"
    with pytest.raises(UsageError, match="as a whole"):
        env.set_attr("force_mag", 1.0, env_ids=[0])
    seen = random_steps(env, 300, steps=3)
    assert max(length for ctx in seen for length in ctx.episode_lengths) == 15
    assert all(ctx.episode_returns == [length / 2 for length in ctx.episode_lengths] for ctx in seen)
    for ctx in seen:  # The cart moves by its velocity, so no row spans a reset.
        batch = ctx.trajectories
        torch.testing.assert_close(batch.next_obs[:, 0], batch.obs[:, 0] + 0.02 * batch.obs[:, 1])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_pys_vector_env(mode):
    kwargs = dict(autoreset_mode=mode, max_num_frames_per_episode=80, img_height=8, img_width=8)
    env = manager(id="ale_py:ALE/Pong-v5", type="vector", num_envs=3, kwargs=kwargs, info_keys=["episode_frame_number"])
    (ctx,) = random_steps(env, 150)
    assert (ctx.trajectories.obs.dtype, ctx.trajectories.obs.shape[1:]) == (torch.uint8, (4, 8, 8))
    assert ctx.env_episode >= 3
    going_on = ~ctx.trajectories.done[:-1] & ~ctx.trajectories.done[1:] & (ctx.trajectories.env_data_id.diff() == 0)
    assert set(ctx.trajectories.info_episode_frame_number.diff()[going_on].tolist()) == {4}
    assert set(ctx.episode_lengths) == {80 // 4}
    # A step shifts the frame stack by one, which a reset does not.
    assert torch.equal(ctx.trajectories.next_obs[:, :3], ctx.trajectories.obs[:, 1:])


def test_gymnasiums_async_vector_env():
    kwargs = dict(vectorization_mode="async", vector_kwargs=dict(autoreset_mode="SameStep"))
    env = manager(id="tests.support.toy_envs:Counter-v0", type="vector", num_envs=2, kwargs=kwargs)
    env.set_attr("length", 2)
    assert (env.get_attr("length"), env.call("times", 1, plus=4)) == ([2, 2], [4, 4])
    assert random_steps(env, 8)[0].trajectories.next_obs[:, 2].tolist() == [1, 2] * 4


def test_a_vector_env_given_as_an_instance_is_used_once():
    env = VectorEnvManager(gym.make_vec("CartPole-v1", 3))
    assert len(random_steps(env, 9)[0].trajectories) == 9
    with pytest.raises(UsageError, match="pass a function"):
        env.launch()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_env_written_in_torch_gets_tensors_on_its_device(device, monkeypatch):
    class InTorch(Counter):
        def step(self, action):
            assert action.device.type == device
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, torch.tensor(reward, device=device), torch.tensor(terminated, device=device), truncated, info

        def observe(self):
            return torch.tensor(super().observe(), device=device, requires_grad=True)

    monkeypatch.setitem(gym.registry, "InTorch-v0", gym.envs.registration.EnvSpec("InTorch-v0", InTorch))
    (ctx,) = random_steps(manager(id="InTorch-v0", device=device), 4)
    assert (ctx.trajectories.obs[:, 2].tolist(), ctx.episode_returns) == ([0, 1, 2, 0], [3])


def test_a_wrapper_that_does_not_fit_is_named():
    with pytest.raises(ConfigError, match=r"env\.wrappers: ClipReward wraps vector envs"):
        manager(id="CartPole-v1", wrappers=["gymnasium.wrappers.vector:ClipReward"]).launch()
    with pytest.raises(ConfigError, match=r"env\.wrappers: TimeLimit can't be built"):
        manager(id="CartPole-v1", wrappers=["gymnasium.wrappers:TimeLimit"]).launch()
    with pytest.raises(UsageError, match=r"env\.info_keys"):
        random_steps(SerialEnvManager([Chatty], info_keys=["text"]), 2)


def test_values_that_an_integer_space_cannot_hold_are_caught():
    env = Counter()
    env.observation_space, env.observe = gym.spaces.Box(0, 255, (1,), np.uint8), lambda: np.array([300.0])
    with pytest.raises(EnvError, match="uint8 can't hold"):
        SerialEnvManager([lambda: env]).launch()
    with pytest.raises(EnvError, match=r"Env 0 .* uint8 can't hold"):
        VectorEnvManager(gym.vector.SyncVectorEnv([lambda: env])).launch()
    native = gym.make_vec("CartPole-v1", 2)
    native.single_observation_space = gym.spaces.Box(0, 255, (1,), np.uint8)
    native.reset = lambda seed: (np.array([[1], [np.nan]]), {})
    with pytest.raises(EnvError, match=r"Env 1 .* is NaN"):
        VectorEnvManager(native).launch()


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_vector_env_makes_as_many_updates_as_serial_envs(algorithm):
    overrides = {"env.num_envs": 8, "max_env_step": 1030, "policy.learn.batch_size": 32}
    serial, vector = (metrics(trained(algorithm, overrides | {"env.type": kind}))[-1] for kind in ("serial", "vector"))
    assert (vector["env_step"], vector["train_iter"]) == (serial["env_step"], serial["train_iter"])


def test_rows_that_a_vector_env_gives_too_many_come_first_in_the_next_rollout():
    own = [dict(env_id=each, length=2 + each) for each in range(3)]
    env = manager(id="tests.support.toy_envs:Counter-v0", type="vector", num_envs=3, per_env_kwargs=own)
    seen = random_steps(env, 6, steps=12)
    assert [(len(ctx.trajectories), ctx.env_step) for ctx in seen] == [(6, 6 * count) for count in range(1, 13)]
    for env_id, lane in lanes(seen).items():
        assert [row.obs[2] for row in lane] == [step % (2 + env_id) for step in range(len(lane))]
