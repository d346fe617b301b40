import pytest
import torch

from middleware import StepCollector, reward_clipper
from pipeline import ConfigError, load_config
from pipeline.envs import make_env_manager
from tests.support.helpers import config, policy_for, run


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
