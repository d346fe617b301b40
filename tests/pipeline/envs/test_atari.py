from contextlib import closing

import numpy as np
import pytest
import torch

from middleware import StepCollector, reward_clipper
from pipeline import ConfigError, load_config
from pipeline.envs import make_env_manager
from pipeline.trained.demonstrations import record_demonstrations
from tests.support.helpers import config, long_case, policy_for, run, untrained_run


@pytest.mark.long
def test_pong_gives_stacks_of_four_small_grey_frames_to_the_nature_cnn():
    cfg = load_config("pong_dqn", {"policy.collect.n_sample": 30})
    env, policy = make_env_manager(cfg), policy_for(cfg)
    [ctx] = run(StepCollector(cfg, policy, env))
    obs, next_obs = ctx.trajectories.obs, ctx.trajectories.next_obs
    assert (obs.shape, obs.dtype) == ((30, 4, 84, 84), torch.uint8)
    assert (torch.equal(obs[:, 1:], next_obs[:, :3]), torch.equal(obs, next_obs)) == (True, False)
    assert sum(each.numel() for each in policy.model.parameters()) == 1_687_206


def test_skipping_frames_twice_is_refused():
    with pytest.raises(ConfigError, match=r"Set env.kwargs.frameskip=1"):
        policy_for(load_config("pong_dqn", ["env.kwargs.frameskip=4"]))


def test_clipping_rewards_leaves_the_logged_returns():
    cfg = config("ppo", {"env.id": "tests.support.toy_envs:FarOff-v0"})
    [ctx] = run(StepCollector(cfg, None, make_env_manager(cfg)), reward_clipper(2))
    assert (set(ctx.trajectories.reward.tolist()), set(ctx.episode_returns)) == ({0, 2}, {0, 100})


def breakout(wrapper):
    lives = dict(name=wrapper, kwargs=dict(terminal_on_life_loss=True, screen_size=8))
    env = dict(id="ale_py:ALE/Breakout-v5", kwargs=dict(frameskip=1), wrappers=[lives], info_keys=["lives"])
    return config("ppo", {"env": env | {"num_envs": 1}, "policy.collect.n_sample": 400})


@pytest.mark.parametrize(
    "wrapper", ["pipeline.envs.atari:preprocess", long_case("gymnasium.wrappers:AtariPreprocessing")]
)
def test_a_lost_life_ends_the_learners_episode_and_scores_are_for_whole_games(wrapper):
    cfg = breakout(wrapper)
    [ctx] = run(StepCollector(cfg, None, make_env_manager(cfg)))
    rows = ctx.trajectories
    assert rows.info_lives[rows.terminated][:5].tolist() == [4, 3, 2, 1, 0]
    length = int(rows.terminated.nonzero()[4]) + 1
    assert (ctx.episode_lengths[0], ctx.episode_returns[0]) == (length, rows.reward[:length].sum())
    assert len(ctx.episode_returns) == ctx.env_episode // 5


@pytest.mark.long
def test_record_counts_whole_games():
    run_dir = untrained_run("ppo", {"env": dict(breakout("pipeline.envs.atari:preprocess").env)})
    returns, _ = record_demonstrations(run_dir, "games.npz", 1, 0, sample=True)
    recorded = dict(np.load("games.npz"))
    assert (recorded["terminals"].sum(), [recorded["rewards"].sum()]) == (5, returns)


@pytest.mark.long
def test_a_game_resumes_in_a_later_life(caplog):
    cfg = breakout("pipeline.envs.atari:preprocess")
    with closing(make_env_manager(cfg)) as env, closing(make_env_manager(cfg)) as resumed:
        assert sum(env.step([1]).done[0] for _ in range(40))
        resumed.load_state_dict(env.state_dict())
        for _ in range(120):
            one, other = env.step([1]), resumed.step([1])
            assert (one.info, one.obs.tolist()) == (other.info, other.obs.tolist())
    assert caplog.text == ""
