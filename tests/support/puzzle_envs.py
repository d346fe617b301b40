"""Tiny envs with a known optimum, in each kind of space. A config names them as "tests.support.puzzle_envs:Echo-v0"."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def _dot(shape, at, dtype=np.uint8, value=255):
    image = np.zeros(shape, dtype)
    image[at] = value
    return image


_INNER = spaces.Dict(deep=spaces.Tuple([spaces.Box(-1, 1, (), np.float16)]), flag=spaces.Box(0, 1, (2,), np.bool_))
# Each space, and how it shows a bit.
OBSERVATIONS = {
    "Box": (spaces.Box(-1, 1, (2, 2), np.int8), lambda bit: np.full((2, 2), 2 * bit - 1, np.int8)),
    "Discrete": (spaces.Discrete(2, start=-1), lambda bit: bit - 1),
    "MultiDiscrete": (spaces.MultiDiscrete([[2, 3]], start=[[1, 1]]), lambda bit: np.array([[2, 1 + 2 * bit]])),
    "MultiBinary": (spaces.MultiBinary([1, 2]), lambda bit: np.array([[bit, 1 - bit]], np.int8)),
    "channels last": (spaces.Box(0, 255, (5, 6, 3), np.uint8), lambda bit: _dot((5, 6, 3), np.s_[:, :, bit])),
    "channels first": (spaces.Box(0, 1, (1, 5, 5)), lambda bit: _dot((1, 5, 5), np.s_[0, 4 * bit], np.float32, 1)),
    "nested": (
        spaces.Tuple([spaces.Box(0, 255, (5, 5), np.uint8), _INNER, spaces.Box(0, 9, (1,), np.uint16)]),
        lambda bit: (
            np.zeros((5, 5), np.uint8),
            {"deep": (np.array(2 * bit - 1, np.float16),), "flag": np.array([True, False])},
            np.zeros(1, np.uint16),
        ),
    ),
}
# Each space, and the best action for a bit.
ACTIONS = {
    "Discrete": (spaces.Discrete(3, start=5), lambda bit: 5 + bit),
    "Box": (spaces.Box(2, 4, (1, 1), np.float64), lambda bit: [[2.5 + bit]]),
    "Box at its bounds": (spaces.Box(2, 4, (1,)), lambda bit: [2 + 2 * bit]),
    "MultiDiscrete": (spaces.MultiDiscrete([3, 2], start=[-1, 4]), lambda bit: [bit, 5 - bit]),
    "MultiBinary": (spaces.MultiBinary([2, 1]), lambda bit: [[bit], [1 - bit]]),
    "integer Box": (spaces.Box(-1, 2, (1,), np.int32), lambda bit: [bit]),
    "Dict": (
        spaces.Dict(x=spaces.Box(-1, 1, (1,)), k=spaces.Discrete(3)),
        lambda bit: {"k": 2 * bit, "x": [0.5 - bit]},
    ),
    "Tuple": (
        spaces.Tuple([spaces.Box(-np.inf, np.inf, ()), spaces.Dict(press=spaces.MultiBinary(1))]),
        lambda bit: (bit - 0.5, {"press": [bit]}),
    ),
}


def numbers(action):
    if isinstance(action, dict | tuple):
        parts = [action[key] for key in sorted(action)] if isinstance(action, dict) else action
        return np.concatenate([numbers(part) for part in parts])
    return np.ravel(action).astype(float)


class Echo(gym.Env):
    """Shows a bit at t = 0 and no other time. The action at t = `delay` costs its distance from that bit's best."""

    def __init__(self, obs="Box", action="Discrete", delay=0):
        (self.observation_space, self.showing), (self.action_space, self.best) = OBSERVATIONS[obs], ACTIONS[action]
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.t = int(self.np_random.integers(2)), 0
        return self.showing(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        if self.t <= self.delay:
            return 0 * self.showing(0), 0.0, False, False, {}
        cost = np.square(numbers(action) - numbers(self.best(self.bit))).sum()
        return self.showing(self.bit), 1.0 - min(cost, 2.0), True, False, {}


class Legal(gym.Env):
    """Allows `legal` of `size` actions at random, and fails on any other. Action a pays a / size, for `length` steps.

    The mask is in the `info` or in the `obs`. The last one of an episode allows nothing.
    """

    def __init__(self, where="info", size=5, legal=2, length=2, choices=1, free_steps=0):
        self.free_steps = free_steps  # These have no mask at all.
        self.where, self.size, self.legal, self.length, self.choices = where, size, legal, length, choices
        self.action_space = spaces.Discrete(size) if choices == 1 else spaces.MultiDiscrete([size] * choices)
        self.observation_space = time = spaces.Box(0, length, (1,), np.float32)
        if where == "obs":
            self.observation_space = spaces.Dict(time=time, action_mask=spaces.MultiBinary(size * choices))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.mask[range(self.choices), action].all(), f"{action} is illegal"
        self.t += 1
        obs, info = self.observe()
        return obs, np.mean(action) / self.size, self.t == self.length, False, info

    def observe(self):
        self.mask = np.zeros((self.choices, self.size), np.int8)
        for flags in self.mask if self.t < self.length else ():
            flags[self.np_random.choice(self.size, self.legal, replace=False)] = 1
        time, mask = np.array([self.t], np.float32), {"action_mask": self.mask.ravel()}
        if self.t < self.free_steps:
            self.mask[:], mask = 1, {}
        return ({"time": time} | mask, {}) if self.where == "obs" else (time, mask)


class MixedBandit(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(1), ACTIONS["Dict"][0]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 0, float(action["k"] == 2) - (action["x"].item() - 0.5) ** 2, True, False, {}


class Catch(gym.Env):
    """A ball falls for 4 steps down one of 5 columns, in an image of `zoom` pixels a cell. Catching it pays 1."""

    def __init__(self, zoom=2):
        self.observation_space = spaces.Box(0, 255, (5 * zoom, 5 * zoom, 3), np.uint8)
        self.action_space, self.zoom = spaces.Discrete(3), zoom

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.ball, self.paddle), self.t = self.np_random.integers(5, size=2), 0
        return self.observe(), {}

    def step(self, action):
        self.paddle, self.t = min(4, max(0, self.paddle + action - 1)), self.t + 1
        return self.observe(), float(self.t == 4 and self.ball == self.paddle), self.t == 4, False, {}

    def observe(self):
        cells = _dot((5, 5, 3), (self.t, self.ball, 0)) + _dot((5, 5, 3), (4, self.paddle, 1))
        return cells.repeat(self.zoom, 0).repeat(self.zoom, 1)


for toy in (Echo, Legal, MixedBandit, Catch):
    if f"{toy.__name__}-v0" not in gym.registry:
        gym.register(
            f"{toy.__name__}-v0", entry_point=f"tests.support.puzzle_envs:{toy.__name__}", disable_env_checker=True
        )


ECHO, LEGAL = "tests.support.puzzle_envs:Echo-v0", "tests.support.puzzle_envs:Legal-v0"
