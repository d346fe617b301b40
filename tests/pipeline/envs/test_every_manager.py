"""The suite that all env managers pass."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from middleware import EpisodeCollector, PPOFStepCollector, StepCollector, reset_each_iteration, step_counter
from pipeline import UsageError
from pipeline.trained.evaluation import evaluate
from tests.support.helpers import Scripted, config, run
from tests.support.managers import MANAGERS, lanes
from tests.support.toy_envs import Chatty, Counter, Match, Mutating, Sleepy


@pytest.fixture(params=MANAGERS)
def manager(request):
    return MANAGERS[request.param]


def counting(*lengths, end="terminated"):
    return [partial(Counter, length, end, env_id) for env_id, length in enumerate(lengths)]


class Echo(Scripted):
    """Its action follows from the observation, so a row put together from two steps shows."""

    def collect(self, obs, **kwargs):
        return {"action": obs.sum(1).long() % 2, "seen": obs}


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_only_real_steps_are_stored_each_env_in_order(manager, end):
    env = manager(counting(3, 3, 2, end=end))
    seen = run(PPOFStepCollector(0, Echo(), env, 7, between=[step_counter(env)]), steps=12)
    ids = set()
    for env_id, rows in lanes(seen).items():
        length = 2 if env_id == 2 else 3
        for step, row in enumerate(rows):
            episode, t = divmod(step, length)
            assert row.obs.tolist() == row.seen.tolist() == [env_id, episode, t]
            assert row.next_obs.tolist() == [env_id, episode, t + 1]
            assert (row.action, row.reward, row.step_count) == ((env_id + episode + t) % 2, 1, t)
            assert (row[end], row.done, row.terminated & row.truncated) == (t == length - 1, t == length - 1, False)
            ids.add((env_id, episode, row.env_data_id.item()))
    assert len(ids) == len({each[:2] for each in ids}) == len({each[2] for each in ids})
    assert sum(len(ctx.trajectories) for ctx in seen) == seen[-1].env_step >= 84
    logged = [pair for ctx in seen for pair in zip(ctx.episode_returns, ctx.episode_lengths, strict=True)]
    expected = [(2, 2) if env == 2 else (3, 3) for env, rows in lanes(seen).items() for row in rows if row.done]
    assert sorted(logged) == sorted(expected)
    assert env.closed


def test_only_real_steps_are_stored_when_all_episodes_end_together(manager):
    seen = run(PPOFStepCollector(0, Scripted(), manager(counting(3)), 9))
    batch = seen[0].trajectories
    assert (
        list(zip(batch.obs[:, 2].tolist(), batch.next_obs[:, 2].tolist(), strict=True)) == [(0, 1), (1, 2), (2, 3)] * 3
    )
    assert seen[0].episode_returns == seen[0].episode_lengths == [3] * 3


@pytest.mark.parametrize("nested", [False, True])
def test_an_env_may_reuse_its_array(manager, nested):
    env = manager([partial(Mutating, nested, length=length) for length in (2, 3)])
    batch = run(PPOFStepCollector(0, Scripted(), env, 30))[0].trajectories
    obs, next_obs = (batch.obs.inner.count, batch.next_obs.inner.count) if nested else (batch.obs, batch.next_obs)
    assert torch.equal(next_obs[:, 2], obs[:, 2] + 1)
    assert torch.equal(next_obs[:, 1], obs[:, 1])


def test_each_whole_episode_is_delivered_once(manager):
    lengths = [1, 2, 3, 4, 5, 7, 11, 13]
    cfg = config("dqn", {"policy.collect.n_episode": 3})
    seen = run(EpisodeCollector(cfg, Scripted(), manager(counting(*lengths)), 5), steps=60)
    assert [len(ctx.episodes) for ctx in seen] == [5] + [3] * 59
    delivered = [0] * 8
    for episode in (episode for ctx in seen for episode in ctx.episodes):
        env = int(episode.obs[0, 0])
        assert episode.obs.tolist() == [[env, delivered[env], t] for t in range(lengths[env])]
        delivered[env] += 1


def test_evaluation_gives_each_env_its_share(manager):
    with closing(manager(counting(1, 20))) as env:
        assert evaluate(Scripted(), env, 4, seed=0) == [1, 1, 20, 20]


def test_nested_observations_and_box_actions(manager):
    cfg = config("dqn", {"policy.collect.n_sample": 20})
    batch = run(StepCollector(cfg, None, manager([partial(Match, continuous=True)] * 2)))[0].trajectories
    torch.testing.assert_close(batch.reward, (-4 * (batch.action.ravel() - 2.5 - batch.obs.bit) ** 2).float())
    assert batch.next_obs.noise["1"].unique(dim=0).tolist() == [[1, 2]]


def test_seeds_and_relaunching(manager):
    env = manager([lambda: gym.make("CartPole-v1")] * 2)
    assert (env.action_space, env.env_num, env.closed) == (gym.spaces.Discrete(2), 2, True)
    expected = [gym.make("CartPole-v1").reset(seed=seed)[0].tolist() for seed in (10, 11)]
    with closing(env):
        env.seed(10)
        assert np.array(env.ready_obs).tolist() == expected
        env.step(np.zeros(2, int))
        env.seed([11, 10])
        env.reset()
        assert np.array(env.ready_obs).tolist() == expected[::-1]
        env.close()
        assert env.closed
        assert np.array(env.ready_obs).tolist() not in (expected, expected[::-1])


def test_calls_and_attributes_reach_running_envs_through_wrappers(manager):
    wrapped = [lambda make=make: gym.wrappers.TimeLimit(make(), 99) for make in counting(2, 2)]
    with closing(manager(wrapped)) as env:
        env.step(np.zeros(2, int))
        assert env.call("times", 10, plus=1) == [1, 11]
        env.set_attr("length", 5, env_ids=[1])
        assert (env.get_attr("length"), env.get_attr("env_id", [1])) == ([2, 5], [1])
        finished = {}
        while len(finished) < 2:
            finished = {
                each.env_id: each.length for each in env.step(np.zeros(len(env.ready_obs), int)).finished
            } | finished
        assert finished == {0: 2, 1: 5}
        with pytest.raises(UsageError, match="lenght"):
            env.set_attr("lenght", 5)
        with pytest.raises(Exception, match=r"(?s)failed in call.*missing 1 required"):
            env.call("times")
        assert env.call("times", 2) == [0, 2]


def test_any_info_passes_and_chosen_keys_become_columns(manager):
    factories = [partial(Chatty, length, "terminated", env_id) for env_id, length in enumerate((2, 3))]
    with closing(manager(factories)) as env:
        info = env.step(np.zeros(2, int)).info[0]
        assert (info["t"], info["text"], info["nested"]["pair"][0], "lock" in info) == (1, "x", 1, True)
    env = manager(factories, info_keys=["t", "late", "nested.pair", "never", "stats.score", "mixed"])
    batch = run(PPOFStepCollector(0, Scripted(), env, 30))[0].trajectories
    t = batch.next_obs[:, 2].double()
    assert torch.equal(batch.info_t, t)
    assert torch.equal(batch.info_stats_score, t)
    assert torch.equal(batch.info_mixed, 0.75 * batch.obs[:, 0].double())
    assert torch.equal(batch.info_late, (t > 1) * 0.5)
    assert torch.equal(batch.info_nested_pair, batch.next_obs[:, [2, 0]].double())
    assert "info_never" not in batch


def test_a_reset_at_each_iteration_cuts_episodes_cleanly(manager):
    env = manager([partial(Sleepy, 0.001, length=99, env_id=env_id) for env_id in range(2)])
    seen = run(PPOFStepCollector(0, Scripted(), env, 8), reset_each_iteration(env), steps=3)
    for iteration, ctx in enumerate(seen):
        for env_id, rows in lanes([ctx]).items():
            assert [row.obs.tolist() for row in rows] == [[env_id, iteration, t] for t in range(len(rows))]
            assert [bool(row.truncated) for row in rows] == [row is rows[-1] for row in rows]
    ids = [set(ctx.trajectories.env_data_id.tolist()) for ctx in seen]
    assert len(set.union(*ids)) == sum(map(len, ids))
