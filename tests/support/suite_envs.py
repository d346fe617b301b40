"""Tiny envs that behave as those of popular suites do, or that leave their own spaces."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from tests.support.game_envs import Relay


class Straying(gym.Env):
    """Observes `good`, but `bad` in its step number `at`. Its episodes have three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, good, bad=None, at=None):
        self.observation_space, self.good, self.bad, self.at, self.steps = space, good, bad, at, 0

    def reset(self, *, seed=None, options=None):
        return self.bad if self.at == self.steps == 0 else self.good, {}

    def step(self, action):
        self.steps += 1
        return self.bad if self.steps == self.at else self.good, 1.0, self.steps % 3 == 0, False, {}


class CountingRelay(Relay):
    """Each agent observes the time, which outgrows its space in the third step."""

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def observe(self):
        return dict.fromkeys(super().observe(), self.t)


class TalkingRelay(Relay):
    def observation_space(self, agent):
        return spaces.Dict(seen=super().observation_space(agent), heard=spaces.Text(5))


class Mission(Straying):
    """Has a text among its observations, as MiniGrid does."""

    def __init__(self):
        parts = dict(direction=spaces.Discrete(4), image=spaces.Box(0, 255, (7, 7, 3), np.uint8))
        seen = dict(direction=1, image=np.ones((7, 7, 3), np.uint8), mission="go")
        super().__init__(spaces.Dict(parts | {"mission": spaces.Text(9)}), seen)


class Painter(Straying):
    """Renders `frame`, or raises it. With `modes`, it asserts that the render mode is one of those."""

    def __init__(self, frame=None, modes=None, render_mode=None):
        super().__init__(spaces.Discrete(2), 0)
        assert modes is None or render_mode in (None, *modes)
        self.frame, self.render_mode = frame, render_mode
        self.metadata = {"render_modes": ["rgb_array"] if modes is None else modes}

    def render(self):
        if isinstance(self.frame, Exception):
            raise self.frame
        return self.frame


class Walk(gym.Env):
    """Walks a unit a step along a line, towards a goal that it never reaches in its five steps.

    Its goal functions are right for a single goal. For a batch, they answer as `for_batches` says.
    """

    observation_space = spaces.Dict(
        {name: spaces.Box(0, 99, (2,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Discrete(2)

    def __init__(self, for_batches="rows", gives_up_within=None):
        self.for_batches, self.gives_up_within, self.calls = for_batches, gives_up_within, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, False, self.t == 5, {}

    def observe(self):
        place = np.array([self.t, 0], np.float32)
        return dict(observation=place, achieved_goal=place, desired_goal=np.array([99, 0], np.float32))

    def distance(self, achieved, desired):
        self.calls += 1
        if self.for_batches == "only":
            return np.linalg.norm(achieved - desired, axis=1)
        if achieved.ndim == 1 or self.for_batches == "scalar":
            return np.linalg.norm(achieved - desired)
        if self.for_batches == "raises":
            return float(achieved[0] - desired[0])
        if self.for_batches == "broadcast":
            return np.full(len(achieved), np.linalg.norm(achieved - desired))
        return np.linalg.norm(achieved - desired, axis=0 if self.for_batches == "columns" else 1)

    def compute_reward(self, achieved, desired, info):
        return -self.distance(achieved, desired)

    def compute_terminated(self, achieved, desired, info):
        return self.distance(achieved, desired) < 0.5

    def compute_truncated(self, achieved, desired, info):
        if self.gives_up_within is None:
            raise NotImplementedError
        return self.distance(achieved, desired) < self.gives_up_within


class Turns(AECEnv):
    """Two agents move twice each. A move earns its mover 1, and the last one earns both another 3.

    `pays` says how the env hands that over. An agent that waits observes None.
    """

    metadata = {}

    def __init__(self, pays="both ways"):
        self.possible_agents, self.pays = ["first", "second"], pays

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.moves if agent == self.agent_selection else None

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "first", 0
        self.rewards, self._cumulative_rewards, self.owed = (dict.fromkeys(self.agents, 0) for _ in range(3))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def last(self, observe=True):
        obs, reward, *rest = super().last(observe)
        return obs, self.owed[self.agent_selection] if self.pays == "own last" else reward, *rest

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        self.owed[mover] = 0
        if self.pays != "running total":
            self._cumulative_rewards[mover] = 0
        for agent in self.agents:
            for_move, bonus = int(agent == mover), 3 * (self.moves == 4)
            listed = {"last": 0, "own last": 0, "bonus by last": for_move}.get(self.pays, for_move + bonus)
            self.rewards[agent], self.terminations[agent] = listed, self.moves == 4
            self.owed[agent] += for_move + bonus
            self._cumulative_rewards[agent] += 0 if self.pays in ("rewards", "own last") else for_move + bonus
        self.agent_selection = self.agents[self.moves % 2]
        return None
