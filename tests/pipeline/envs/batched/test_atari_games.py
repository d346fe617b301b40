import copy
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

from middleware import StepCollector
from pipeline import ConfigError, load_config
from pipeline.envs import BatchedEnvManager, SerialEnvManager, make_env_manager
from pipeline.envs.atari import preprocess
from pipeline.envs.batched import atari
from pipeline.envs.factory import use_single_envs
from pipeline.envs.scores import scored_episodes
from pipeline.trained.demonstrations import record_demonstrations
from tests.support.helpers import config, long_case, run, untrained_run
from tests.support.resumable import assert_resumes_exactly, resumable


def breakout(options=None, **env):
    wrapper = dict(name="pipeline.envs.atari:preprocess", kwargs=options or {})
    return dict(id="ALE/Breakout-v5", type="batched", kwargs=dict(frameskip=1), wrappers=[wrapper], num_envs=1) | env


def manager(env, **overrides):
    return closing(make_env_manager(config("ppo", {"env": env} | overrides)))


@pytest.mark.parametrize(
    "options",
    [
        dict(terminal_on_life_loss=True),
        long_case(dict(frames=2, frame_skip=3, screen_size=(40, 50), grayscale_obs=False)),
    ],
)
def test_frames_rewards_and_ends_are_those_of_the_wrapper(options):
    # The two draw their no-ops and sticky actions from other generators.
    options, plain = options | {"noop_max": 0}, dict(frameskip=1, repeat_action_probability=0.0)
    with manager(breakout(options, kwargs=plain)) as ours:
        theirs = preprocess(gym.make("ALE/Breakout-v5", **plain), **options)
        assert (type(ours), ours.observation_space) == (BatchedEnvManager, theirs.observation_space)
        obs, games, score, length = theirs.reset()[0], [], 0, 0
        for action in np.random.default_rng(0).integers(4, size=350):
            assert np.array_equal(ours.ready_obs[0], obs)
            step = ours.step([action])
            obs, reward, terminated, truncated, info = theirs.step(action)
            assert np.array_equal(step.obs[0], obs)
            assert (step.reward[0], step.terminated[0], step.truncated[0]) == (reward, terminated, truncated)
            assert step.info[0]["lives"] == info["lives"]
            score, length = score + reward, length + 1
            assert list(scored_episodes(step)) == [(0, score, length)] * (terminated and not info["lives"])
            if terminated:
                obs = theirs.reset()[0]
            if terminated and not info["lives"]:
                games.append(score)
                score = length = 0
    assert max(games) > 0


def test_a_bare_id_is_preprocessed_with_unclipped_rewards_and_a_limit_in_frames():
    cfg = config("ppo", {"env": dict(id="ALE/MsPacman-v5", type="batched", max_episode_steps=400, num_envs=1)})
    [ctx] = run(StepCollector(cfg, None, make_env_manager(cfg), 101))
    rows = ctx.trajectories
    assert (rows.obs.shape, rows.truncated.nonzero().tolist()) == ((101, 4, 84, 84), [[99]])
    assert set(rows.reward.tolist()) == {0, 10}  # What a pellet is worth.
    assert torch.equal(rows.next_obs[99, :3], rows.obs[99, 1:])
    assert torch.equal(rows.obs[100, 0], rows.obs[100, 3])
    use_single_envs(cfg)
    assert (cfg.env.type, cfg.env.kwargs, cfg.env.wrappers) == ("serial", {"frameskip": 1}, breakout()["wrappers"])


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("env.step_timeout=5", "env.step_timeout"),
        ("env.kwargs.difficulty=1", "env.kwargs.difficulty=1"),
        ("env.wrappers=['gymnasium.wrappers:AtariPreprocessing']", "any env.wrappers but"),
        ("env.wrappers=[{name: 'pipeline.envs.atari:preprocess', kwargs: {scale_obs: true}}]", "the option scale_obs"),
    ],
)
def test_what_the_vector_env_cannot_do_runs_on_single_envs(override, cause, caplog):
    assert type(make_env_manager(load_config("pong_ppo", [override]))) is SerialEnvManager
    assert f"can't do {cause}" in caplog.text


def test_a_pong_config_takes_another_env_or_another_manager():
    other = ["env.id=Taxi-v4", "env.kwargs={}", "env.wrappers=[]"]
    assert load_config("pong_ppo", other).env.type == "serial"
    assert load_config("pong_ppo", ["env.wrappers=[]"]).env.type == "serial"
    assert load_config("pong_ppo", ["env.type=batched", *other]).env.type == "batched"
    assert load_config("pong_ppo", ["env.id=ALE/Breakout-v5"]).env.type == "batched"
    with closing(make_env_manager(load_config("pong_dqn", ["env.type=serial"]))) as env:
        assert env.observation_space.shape == (4, 84, 84)


@pytest.mark.parametrize("option", [{"frame_skip": 0}, {"screen_size": -1}, {"noop_max": 1.5}])
def test_a_bad_option_is_named(option):
    with manager(breakout(option)) as env, pytest.raises(ConfigError, match=f"{next(iter(option))} must be a whole"):
        env.launch()


@pytest.mark.long
def test_games_are_restored_across_resets_and_new_seeds_on_any_number_of_threads(monkeypatch, caplog):
    monkeypatch.setattr(atari, "STEPS_BETWEEN_SEEDS", 200)
    settings, actions = breakout({"screen_size": 42}, num_envs=2), np.random.default_rng(0).integers(4, size=(900, 2))
    with manager(settings) as env, manager(settings, threads=2) as resumed:
        for action in actions[:600]:
            env.step(action)
        state = copy.deepcopy(env.state_dict())
        one, other = recorded = state["episodes"]["env"]["actions"]
        assert 600 > len(one) != len(other) < 600  # Each has been seeded again, at a step of its own.
        assert any((each > 3).any() for each in recorded)  # A game has also ended without a new seed.
        resumed.load_state_dict(state)
        for action in actions[600:]:
            one, other = env.step(action), resumed.step(action)
            assert np.array_equal(one.obs, other.obs)
            assert (list(one.info), one.finished) == (list(other.info), other.finished)
        assert caplog.text == ""
        for each in recorded:
            each[-20:] = 0
        resumed.load_state_dict(state)
        resumed.step(actions[0])
    assert "came out otherwise" in caplog.text


@pytest.mark.long
def test_a_run_with_evaluations_resumes_to_the_same_bits():
    env = breakout({"screen_size": 36, "terminal_on_life_loss": True}, max_episode_steps=160)
    brief = {"env": env, "max_env_step": 100, "eval.episodes": 1, "checkpoint.every": 60, "fused": False}
    assert_resumes_exactly(lambda: resumable("dqn", brief), steps=(85,))


@pytest.mark.long
def test_record_counts_whole_games():
    run_dir = untrained_run("ppo", {"env": breakout({"terminal_on_life_loss": True, "screen_size": 8})})
    returns, _ = record_demonstrations(run_dir, "games.npz", 1, 0, sample=True)
    recorded = dict(np.load("games.npz"))
    assert (recorded["terminals"].sum(), [recorded["rewards"].sum()]) == (5, returns)
