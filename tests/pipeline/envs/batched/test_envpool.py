"""These need the extra `envpool`, which is too large for the usual install."""

import sys
from contextlib import closing
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest

from pipeline import ConfigError, UsageError
from pipeline.envs import make_env_manager
from pipeline.envs.scores import scored_episodes
from pipeline.training import resume_run
from tests.support.helpers import config, metrics
from tests.support.resumable import crashed, resumable

needs_envpool = pytest.mark.skipif(find_spec("envpool") is None, reason="needs the extra envpool")


def manager(name, seed=0, **env):
    settings = dict(id=f"envpool:{name}", type="batched", num_envs=4) | env
    return closing(make_env_manager(config("ppo", {"env": settings, "seed": seed, "threads": 2})))


def test_without_it_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with manager("CartPole-v1") as env, pytest.raises(UsageError, match=r"rlpipe\[envpool\]"):
        env.launch()


@needs_envpool
def test_every_step_follows_its_own_envs_action_also_around_a_reset():
    truth, ends = gym.make("CartPole-v1").unwrapped, set()
    with manager("CartPole-v1", max_episode_steps=20) as env:
        for actions in np.random.default_rng(0).integers(2, size=(100, 4)):
            before, step = env.ready_obs, env.step(actions)
            for row in range(4):
                truth.reset()
                truth.state = before[row].astype(float)
                assert step.obs[row] == pytest.approx(truth.step(actions[row])[0], abs=1e-5)
            assert (np.abs(env.ready_obs[step.done]) <= 0.05).all()
            assert all(total == length <= 20 for _, total, length in step.finished)
            ends |= set(zip(step.terminated.tolist(), step.truncated.tolist(), strict=True))
    assert ends == {(False, False), (True, False), (False, True)}


@needs_envpool
@pytest.mark.parametrize("name", ["CartPole-v1", "MiniGrid-Empty-Random-5x5-v0"])
def test_the_seed_decides_each_envs_episodes_under_any_manager(name):
    def observed(seed, **settings):
        with manager(name, seed, kwargs={"max_episode_steps": 3}, **settings) as env:
            return repr([env.ready_obs, *(env.step([0, 1, 1, 0]).obs for _ in range(3))])

    assert observed(0) == observed(0) == observed(0, type="serial") != observed(1)


@needs_envpool
def test_observations_lie_in_their_space():
    with manager("CheetahRun-v1", num_envs=1) as env:
        assert {name: rows[0] for name, rows in env.ready_obs.items()} in env.observation_space


@needs_envpool
def test_scores_are_unclipped_and_for_whole_games():
    options = dict(episodic_life=True, reward_clip=True, img_width=8, img_height=8)
    with manager("MsPacman-v5", kwargs=options, num_envs=1) as env:
        steps = [env.step([2])]
        while not scored_episodes(steps[-1]) and len(steps) < 1500:
            steps.append(env.step([2]))
    pellets = sum(step.reward[0] for step in steps)
    assert sum(step.done[0] for step in steps) == 3
    assert scored_episodes(steps[-1]) == [(0, 10 * pellets, len(steps))]
    assert pellets > 0


@needs_envpool
@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'envpool:CartPole-v1'"),
        ("CartPole-v1", {"batch_size": 2}, "All envs step together"),
        ("CartPole-v1", {"seed": 2}, "Set the config's seed"),
        ("CartPole-v1", {"gravity": 2}, "env.kwargs: .* 'gravity'"),
        ("TicTacToe-v1", {}, "several players"),
    ],
)
def test_what_it_cannot_do_is_refused(name, kwargs, message):
    with manager(name, kwargs=kwargs) as env, pytest.raises(ConfigError, match=message):
        env.launch()


@needs_envpool
def test_a_run_resumes_with_new_episodes_and_says_so(caplog):
    env = dict(id="envpool:CartPole-v1", type="batched", num_envs=2)
    resume_run(run_dir := crashed(resumable("a2c", {"env": env, "fused": False}), 115))
    assert "can't be put back in mid-episode" in caplog.text
    assert metrics(run_dir)[-1]["env_step"] >= 200
