"""`terminated` and `truncated` are one bool each, and a Tuple observation has no further parts."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from pipeline.envs import SerialEnvManager, VectorEnvManager
from pipeline.envs.faults import BadData, EnvError
from pipeline.envs.validation import checked_flag_batch


class Returns(gym.Env):
    observation_space, action_space = gym.spaces.Tuple([gym.spaces.Discrete(2)] * 2), gym.spaces.Discrete(2)

    def __init__(self, obs=(0, 1), terminated=False, truncated=False):
        self.result = obs, 1.0, terminated, truncated, {}

    def reset(self, **kwargs):
        return (0, 0), {}

    def step(self, action):
        return self.result


@pytest.fixture(params=[SerialEnvManager, lambda builds: VectorEnvManager(gym.vector.SyncVectorEnv(builds))])
def step(request):
    def step(**result):
        with closing(request.param([lambda: Returns(**result)])) as env:
            return env.step(np.zeros(1, np.int64))

    return step


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (dict(terminated=np.nan), "terminated is nan, not one bool"),
        (dict(truncated=np.array([False, False])), r"truncated is array\(\[False, False\]\), not one bool"),
        (dict(obs=(0, 1, 1)), r"obs does not have the parts \[0, 1\]; got a tuple of 3"),
    ],
)
def test_the_field_is_named(step, result, message):
    with pytest.raises(EnvError, match=message):
        step(**result)


@pytest.mark.parametrize("flag", [1, 0.0, np.True_, np.array([True]), None])
def test_any_one_number_is_a_flag(step, flag):
    assert step(terminated=flag).terminated.tolist() == [bool(flag)]


@pytest.mark.parametrize("batch", [[0.0, np.nan], np.zeros((2, 2), bool)])
def test_a_native_vector_envs_flags_are_checked(batch):
    with pytest.raises(BadData, match="terminated"):
        checked_flag_batch("terminated", batch, 2)
