"""Tiny envs with known answers. A config names them as "tests.support.toy_envs:Counter-v0" and so on."""

import asyncio
import ctypes
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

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

    def times(self, factor, plus=0):
        return self.env_id * factor + plus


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


class FarOff(gym.Env):
    """One step an episode. Observations are from N(1000, 50); action 1 pays 100 above the mean, and 0 below."""

    def __init__(self, continuous=False):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.normal(1000, 50, 2).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, 100.0 * ((np.ravel(action)[0] > 0) == (self.obs[0] > 1000)), True, False, {}


class Recall(gym.Env):
    """Shows a bit and then nothing. The second action pays if it repeats the bit."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.bit - 1], np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), float(self.t == 2 and action == self.bit), self.t == 2, False, {}


class Drift(gym.Env):
    """A noisy walk of random length that observes [position, t, level], and works on its actions in place.

    With `carries`, episodes depend on earlier ones: through generators of its own, or through a
    level that it gives away in a state dict, or keeps secretly.
    """

    def __new__(cls, *arguments, carries=None, **kwargs):
        return super().__new__(Levelled if carries == "state_dict" else cls)

    def __init__(self, continuous=False, carries=None, width=3, hangs_at=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        self.carries, self.hangs_at, self.level, self.steps = carries, hangs_at, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.legacy, self.plain = np.random.RandomState(seed), random.Random(seed)
        self.level += self.carries in ("state_dict", "secretly")
        self.position, self.t = self.np_random.normal(), 0
        if self.carries == "generators":
            self.position += self.legacy.normal() + self.plain.random()
        return self.observe(), {}

    def step(self, action):
        action *= 2
        self.position += np.ravel(action)[0] - 0.5 + self.np_random.normal()
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps == self.hangs_at:
            Path("hanging").touch()
            time.sleep(1000)
        return self.observe(), -abs(self.position), self.np_random.random() < 0.1, self.t == 12, {}

    def observe(self):
        return np.resize(np.array([self.position, self.t, self.level], np.float32), self.observation_space.shape)


class Levelled(Drift):
    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Movie(gym.Env):
    """84x84 frames of noise that start with their episode's number and t. Truncated every 50 steps."""

    def __init__(self):
        self.observation_space = spaces.Box(0, 255, (84, 84), np.uint8)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(2**31)), 0
        return self.frame(self.episode, 0), {}

    def step(self, action):
        self.t += 1
        return self.frame(self.episode, self.t), 0.0, False, self.t == 50, {}

    @staticmethod
    def frame(episode, t):
        numbers = np.random.default_rng([episode, t]).integers(2**62, size=84 * 84 // 8)
        numbers[:2] = episode, t
        return numbers.view(np.uint8).reshape(84, 84)

    @staticmethod
    def position(frame):
        return frame.ravel()[:16].view(np.int64).tolist()


class GlobalNoise(Constant):
    """Draws its rewards from NumPy's global generator, as careless envs do."""

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, np.random.normal(), terminated, truncated, info


class Broken(Counter):
    def step(self, action):
        raise OSError("the simulator is on fire")


class Sized(Counter):
    def __init__(self, size):
        super().__init__()
        self.observation_space = spaces.Box(0, 9, (size,), np.float32)

    def observe(self):
        return np.full(self.observation_space.shape, self.t, np.float32)


class Sleepy(Counter):
    def __init__(self, seconds, **kwargs):
        super().__init__(**kwargs)
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Awaiting(Counter):
    """Its methods are coroutines."""

    async def reset(self, **kwargs):
        await asyncio.sleep(0)
        return super().reset(**kwargs)

    async def step(self, action):
        await asyncio.sleep(0.001)
        return super().step(action)

    async def thread_name(self):
        return threading.current_thread().name


class Gated(Counter):
    """Each step waits until a file exists."""

    def __init__(self, gate, **kwargs):
        super().__init__(**kwargs)
        self.gate = Path(gate)

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.005)
        return super().step(action)


class Faulty(Counter):
    """Fails in one phase; in `step`, at its `at`-th. With a `once` file, only while that does not exist."""

    def __init__(self, how=None, phase="step", at=1, once=None, **kwargs):
        super().__init__(**kwargs)
        self.how, self.phase, self.at, self.once = how, phase, at, once
        self.level = 0
        self.misbehave("constructor")

    def reset(self, **kwargs):
        if self.episode + 2 == self.at:
            self.misbehave("reset")
        return super().reset(**kwargs)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if len(self.actions) == self.at and self.misbehave("step"):
            obs[1] = np.nan if self.how == "nan" else obs[1]
            return obs[:1] if self.how == "shape" else obs, np.inf if self.how == "inf" else reward, *rest
        return obs, reward, *rest

    def misbehave(self, phase):
        if phase != self.phase or self.how is None or (self.once and Path(self.once).exists()):
            return False
        if self.once:
            Path(self.once).touch()
        if self.how == "raise":
            raise OSError("the simulator is on fire")
        if self.how == "sys.exit":
            sys.exit(3)
        if self.how == "exit":
            os._exit(3)
        if self.how == "hang":
            time.sleep(3600)
        if self.how == "freeze":  # In C, holding the GIL, and with a child process.
            child = subprocess.Popen(["sleep", "3600"])
            Path(f"child-{child.pid}.pid").touch()
            ctypes.PyDLL(None).sleep(3600)
        return True


class Chatty(Counter):
    """Its info differs from step to step, and holds things that can't be pickled."""

    def reset(self, **kwargs):
        self.stats = getattr(self, "stats", {})
        self.stats["score"] = 0
        return super().reset(**kwargs)

    def step(self, action):
        *result, _ = super().step(action)
        info = {"t": self.t, "ragged": [0] * self.t, "text": "x", "nested": {"pair": np.array([self.t, self.env_id])}}
        self.stats["score"] = self.t
        info |= {"stats": self.stats, "mixed": 0.75 if self.env_id else 0, "sized": np.zeros(self.env_id + 1)}
        info |= {"lock": threading.Lock(), "none": None} if self.t == 1 else {"late": np.float64(0.5)}
        return *result, info


class Reporting(Counter):
    """Says where it runs."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pid = os.getpid()
        self.cpus, self.mark = os.sched_getaffinity(0), os.environ.get("MARK")
        Path(f"worker-{self.pid}.pid").touch()

    def has_imported(self, name):
        return name in sys.modules


def mark_process():
    os.environ["MARK"] = "set"


for toy in (Counter, Constant, Match, FarOff, Recall, Drift, GlobalNoise, Broken, Awaiting, Faulty, Reporting):
    if f"{toy.__name__}-v0" not in gym.registry:
        gym.register(
            f"{toy.__name__}-v0", entry_point=f"tests.support.toy_envs:{toy.__name__}", disable_env_checker=True
        )


NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 2), np.uint8),
    parts=spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.MultiBinary(2)]
    ),
    scalar=spaces.Box(1, 2, (), np.float64),
)
