"""Tiny envs with known answers. A config names them as "tests.toys:Counter-v0" and so on."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes [env_id, episode, t], pays 1 a step, and ends after `length` steps."""

    def __init__(self, length=3, end="terminated", env_id=0):
        self.observation_space = spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.length, self.end, self.env_id = length, end, env_id
        self.episode, self.t = -1, 0
        self.actions = []
        self.is_closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        over = self.t >= self.length
        return self.observe(), 1.0, over and self.end == "terminated", over and self.end == "truncated", {"t": self.t}

    def observe(self):
        return np.array([self.env_id, self.episode, self.t], np.float32)

    def close(self):
        self.is_closed = True


class Mutating(Counter):
    """Returns one array again and again, bare or inside a Dict."""

    def __init__(self, nested, **kwargs):
        super().__init__(**kwargs)
        self.array, self.nested = np.zeros(3, np.float32), nested
        if nested:
            self.observation_space = spaces.Dict(inner=spaces.Dict(count=self.observation_space))

    def observe(self):
        self.array[:] = super().observe()
        return {"inner": {"count": self.array}} if self.nested else self.array


class Constant(gym.Env):
    """One observation and a reward of 1, truncated every 5 steps or terminated at each."""

    def __init__(self, end="truncated", continuous=False):
        self.observation_space = spaces.Box(0, 1, (1,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        self.end = end

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), 1.0, self.end == "terminated", self.end == "truncated" and self.t == 5, {}


class Match(gym.Env):
    """Shows a bit inside a Dict. The best action is 5 + bit of {5, 6, 7}, or 2.5 + bit in [2, 4]."""

    def __init__(self, continuous=False):
        noise = spaces.Tuple([spaces.Box(0, 1, (2, 1), np.float64), spaces.MultiDiscrete([2, 3])])
        self.observation_space = spaces.Dict(bit=spaces.Discrete(2), noise=noise)
        self.action_space = spaces.Box(2, 4, (1, 1), np.float64) if continuous else spaces.Discrete(3, start=5)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.showing(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = -4 * (action.item() - 2.5 - self.bit) ** 2 if self.continuous else float(action == 5 + self.bit)
        return self.showing(self.bit), reward, True, False, {}

    @staticmethod
    def showing(bit):
        return {"bit": bit, "noise": (np.full((2, 1), 0.5), np.array([1, 2]))}


class GlobalNoise(Constant):
    """Draws its rewards from NumPy's global generator, as careless envs do."""

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, np.random.normal(), terminated, truncated, info


class Broken(Counter):
    def step(self, action):
        raise OSError("the simulator is on fire")


for toy in (Counter, Constant, Match, GlobalNoise, Broken):
    if f"{toy.__name__}-v0" not in gym.registry:
        gym.register(f"{toy.__name__}-v0", entry_point=f"tests.toys:{toy.__name__}", disable_env_checker=True)
