"""An env that only adapts a simulator, as MinAtar's and dm_control's do, resumes in mid-episode."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
from gymnasium import spaces

from pipeline.envs import SerialEnvManager
from tests.support.suite_envs import Straying


class Adapter(Straying):
    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,), np.float64), None)
        self.game = SimpleNamespace(task=SimpleNamespace(random=np.random.RandomState()), library=np.random)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.game.task.random = np.random.RandomState(seed)
        self.steps = 0
        return self.game.task.random.rand(1), {}

    def step(self, action):
        return self.game.task.random.rand(1), *super().step(action)[1:]


def test_the_generator_of_a_simulator_inside_the_env_is_restored(caplog):
    with closing(SerialEnvManager([Adapter])) as unbroken, closing(SerialEnvManager([Adapter])) as resumed:
        unbroken.seed(0)
        for _ in range(7):
            unbroken.step([0])
        resumed.load_state_dict(unbroken.state_dict())
        assert [resumed.step([0]).obs.item() for _ in range(5)] == [unbroken.step([0]).obs.item() for _ in range(5)]
    assert not caplog.records
