"""Datasets as members of an online replay buffer."""

import numpy as np
import pytest

from middleware import StepCollector
from pipeline import ConfigError
from pipeline.envs import make_env_manager
from pipeline.replay import ReplayBuffer
from tests.support.datasets import d4rl
from tests.support.helpers import Scripted, config, policy_for, recorded, run, trained
from tests.support.puzzle_envs import LEGAL


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_demonstrations_keep_their_share_of_each_batch(sampler):
    demonstrations = recorded("tests.support.toy_envs:Counter-v0", dict(env_id=7), 40, Scripted())["dataset"]
    member = dict(load=demonstrations, share=0.25, writer="immutable", sampler=sampler)
    settings = {"env.id": "tests.support.toy_envs:Counter-v0", "replay.members": [member], "replay.sampler": sampler}
    buffer = ReplayBuffer.from_config(cfg := config("dqn", settings))
    [ctx] = run(StepCollector(cfg, None, make_env_manager(cfg), 100))
    buffer.extend(ctx.trajectories, ctx.trajectory_end_idx)
    assert (buffer.sample(64).obs[:, 0] == 7).sum() == 16
    assert (trained("dqn", settings) / "summary.json").exists()


def test_demonstrations_leave_online_rows_their_masks_and_rnn_states_and_are_clipped_alike():
    demonstrations = d4rl(rewards=np.full(7, 100.0), actions=np.zeros((7, 1)))
    settings = {"env.id": LEGAL, "replay.members": [dict(load=demonstrations, share=0.5)], "policy.reward_clip": 2}
    cfg = config("dqn", settings | {"policy.model.recurrent": "gru", "policy.learn.batch_size": 8})
    env = make_env_manager(cfg)
    buffer = ReplayBuffer.from_config(cfg, env.observation_space, env.action_space)
    for ctx in run(StepCollector(cfg, policy := policy_for(cfg), env), steps=5):
        buffer.extend(ctx.trajectories, ctx.trajectory_end_idx)
    sample = buffer.sample(8)
    online, shown = sample[sample.member == 0], sample[sample.member == 1]
    assert ((online.action_mask.sum(1) == 2).all(), online.state.any(), shown.state.any()) == (True, True, False)
    assert (set(shown.reward.tolist()), policy.learn(sample)["loss"] < 10) == ({2}, True)
    with pytest.raises(ConfigError, match="'observations' has rows of shape"):
        trained("dqn", {"replay.load": demonstrations})
