"""Networks as a user would write them: with BatchNorm and dropout, for flat observations."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.spaces import Discrete, flatdim
from torch import nn


def body(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, outputs))


class OwnQ(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.net = body(flatdim(observation_space), flatdim(action_space))

    def forward(self, obs):
        return self.net(obs)


class OwnActorCritic(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.net = body(flatdim(observation_space), flatdim(action_space) + 1)
        self.log_std = None if isinstance(action_space, Discrete) else nn.Parameter(torch.zeros(flatdim(action_space)))

    def forward(self, obs):
        out = self.net(obs)
        return (out[:, 1:], out[:, :1]) if self.log_std is None else (out[:, 1:], self.log_std, out[:, 0])


class _Actor(nn.Module):
    def __init__(self, encoder, actions):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(8, 2 * actions)

    def forward(self, obs):
        return self.head(self.encoder(obs)).chunk(2, dim=1)


class _Critic(nn.Module):
    def __init__(self, encoder, actions):
        super().__init__()
        self.encoder, self.head = encoder, body(8 + actions, 2)

    def forward(self, obs, action):
        return self.head(torch.cat([self.encoder(obs), action], dim=1)).unbind(1)


class OwnSoftActorCritic(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        encoder = nn.Linear(flatdim(observation_space), 8)
        self.actor, self.critic = _Actor(encoder, flatdim(action_space)), _Critic(encoder, flatdim(action_space))


OBS = spaces.Box(-9, 9, (2,), np.float32)


class Scale(nn.Module):
    """The observation is the Q values or the logits, and its first entry is the value."""

    def __init__(self, with_value=False):
        super().__init__()
        self.weight, self.with_value = nn.Parameter(torch.ones(2)), with_value

    def forward(self, obs):
        return (obs * self.weight, obs[:, 0]) if self.with_value else obs * self.weight
