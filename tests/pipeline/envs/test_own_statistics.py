"""Moments that users keep themselves: which are frozen, which are warned of, and how older journals take them."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from pipeline.envs import SerialEnvManager, VectorEnvManager
from tests.support.evaluation_envs import Levels

NO_ACTION = np.zeros(1, np.int64)


class Mean:
    def __init__(self):
        self.mean, self.var, self.count = 0.0, 0.0, 0

    def update(self, value):
        self.count += 1
        self.mean += (value - self.mean) / self.count


class PaysItsMean(Levels):
    """Pays 2 a step, by way of moments that each reset clears."""

    def __init__(self):
        super().__init__()
        self.paid = Mean()

    def reset(self, **kwargs):
        self.paid.__init__()
        return super().reset(**kwargs)

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.paid.update(2.0)
        return obs, self.paid.mean, *rest


class CenteredInEpisode(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = Mean()

    def reset(self, **kwargs):
        self.seen.__init__()
        return super().reset(**kwargs)

    def observation(self, obs):
        self.seen.update(obs.item())
        return obs - self.seen.mean


class Welford(gym.ObservationWrapper):
    n, average, m2 = 0, 0.0, 0.0

    def observation(self, obs):
        self.n, before = self.n + 1, obs - self.average
        self.average = self.average + before / self.n
        self.m2 = self.m2 + before * (obs - self.average)
        return obs - self.average


class Differences(gym.ObservationWrapper):
    steps, clock, last = 0, 0.0, 0.0

    def reset(self, **kwargs):
        self.clock = 0.0
        return super().reset(**kwargs)

    def observation(self, obs):
        self.steps, self.clock, self.last, before = self.steps + 1, self.clock + 0.1, obs, self.last
        return obs - before


def serial(build):
    (env := SerialEnvManager([build])).seed(0)
    return closing(env)


def play(env, steps):
    return [(step.obs.item(), step.reward.item()) for step in (env.step(NO_ACTION) for _ in range(steps))]


@pytest.mark.parametrize("build", [PaysItsMean, lambda: CenteredInEpisode(Levels())])
@pytest.mark.parametrize("steps", [0, 5])
def test_the_moments_of_one_episode_are_not_frozen(build, steps):
    with serial(build) as training, serial(build) as evaluation, serial(build) as untouched:
        training.launch()
        play(training, steps)
        evaluation.use_statistics(training.statistics())
        assert play(evaluation, 25) == play(untouched, 25)


def test_a_journal_without_the_users_moments_is_restored():
    with serial(PaysItsMean) as env, serial(PaysItsMean) as resumed:
        play(env, 25)
        state = env.state_dict()
        del state["episodes"]["runners"][0]["journal"]["before_reset"][-3:]
        resumed.load_state_dict(state)
        assert play(resumed, 20) == play(env, 20)
        resumed.load_lasting_state([each[:-3] for each in env.lasting_state()])


@pytest.mark.parametrize(
    "manager", [SerialEnvManager, lambda builds: VectorEnvManager(gym.vector.SyncVectorEnv(builds))]
)
def test_statistics_under_other_names_get_one_warning(manager):
    with closing(manager([lambda: Welford(Levels())])) as env:
        env.seed(0)
        with pytest.warns(UserWarning, match="Welford") as caught:
            play(env, 330)
    assert len(caught) == 1


def test_frame_stacks_clocks_and_step_counts_get_no_warning(recwarn):
    def build():
        return gym.wrappers.FrameStackObservation(gym.wrappers.TimeAwareObservation(limited()), 2)

    def limited():
        return gym.wrappers.TimeLimit(Differences(Levels()), 20)

    with serial(build) as env:
        for _ in range(330):
            env.step(NO_ACTION)
    assert not [each for each in recwarn if "keeps numbers" in str(each.message)]
