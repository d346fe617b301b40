"""Tiny PettingZoo parallel envs. A config names them as "tests.support.game_envs:Relay" and so on."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """Each agent sees [its number, t, a bit] and is paid 1 for the action (bit + its number) % 2.

    Agent i leaves after `lengths[i]` steps, terminated or truncated. With `pays`, that is every step's reward.
    """

    def __init__(self, lengths=(2, 4), end="terminated", pays=None, is_blind=False):
        self.possible_agents = [f"runner_{number}" for number in range(len(lengths))]
        self.lengths = dict(zip(self.possible_agents, lengths, strict=True))
        self.end, self.pays, self.is_blind = end, pays, is_blind

    def observation_space(self, agent):
        return spaces.Box(0, 9, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.rng = list(self.possible_agents), 0, np.random.default_rng(seed)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        rewards = {agent: self.reward(agent, action) for agent, action in actions.items()}
        obs, over = self.observe(), {agent: self.t == self.lengths[agent] for agent in actions}
        self.agents, never = [agent for agent in actions if not over[agent]], dict.fromkeys(actions, False)
        ends = (over, never) if self.end == "terminated" else (never, over)
        return obs, rewards, *ends, {agent: {} for agent in actions}

    def reward(self, agent, action):
        return float(action == (self.bit + int(agent[-1])) % 2) if self.pays is None else self.pays

    def observe(self):
        self.bit = int(self.rng.integers(2))
        seen = {agent: np.array([int(agent[-1]), self.t, self.bit], np.float32) for agent in self.agents}
        return {agent: each * (not self.is_blind) for agent, each in seen.items()}


class Secret(Relay):
    """One step, which pays both agents the bit that only the second sees."""

    def __init__(self):
        super().__init__(lengths=(1, 1))

    def reward(self, agent, action):
        return float(self.bit)

    def observe(self):
        return super().observe() | {"runner_0": np.zeros(3, np.float32)}


class Unlike(Relay):
    """The second agent acts in a Box, where the bit itself is best."""

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "runner_0" else spaces.Box(-1, 2, (1,))

    def reward(self, agent, action):
        assert self.action_space(agent).contains(action)
        return super().reward(agent, action) if agent == "runner_0" else -((action.item() - self.bit) ** 2)


class HighCard(ParallelEnv):
    """For three rounds, each player holds two of four cards and plays one. The higher card wins 1 from the lower."""

    def __init__(self, where="obs"):
        self.possible_agents, self.where = ["north", "south"], where

    def observation_space(self, agent):
        hand = spaces.MultiBinary(4)
        seen = spaces.Dict(observation=spaces.Discrete(4), action_mask=hand)
        return {"info": hand, "obs": seen, "deep": spaces.Tuple([seen])}[self.where]

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.rng = list(self.possible_agents), 0, np.random.default_rng(seed)
        return self.deal()

    def step(self, actions):
        assert all(self.hands[agent][card] for agent, card in actions.items()), "a card that is not in the hand"
        self.t += 1
        lead, (obs, infos) = float(np.sign(actions["north"] - actions["south"])), self.deal()
        self.agents = self.agents if self.t < 3 else []
        return obs, dict(north=lead, south=-lead), dict.fromkeys(obs, self.t == 3), dict.fromkeys(obs, False), infos

    def deal(self):
        self.hands = {agent: self.rng.permutation(np.array([0, 0, 1, 1], np.int8)) for agent in self.possible_agents}
        masks = {agent: {"action_mask": hand} for agent, hand in self.hands.items()}
        if self.where == "info":
            return self.hands, masks
        seen = {agent: mask | {"observation": self.t} for agent, mask in masks.items()}
        seen = {agent: (each,) if self.where == "deep" else each for agent, each in seen.items()}
        return seen, {agent: {} for agent in masks}
