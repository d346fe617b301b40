"""The network of ppo-cartpole as a user would write it, which therefore runs on autograd."""

from typing import Any

from torch import Tensor, nn


def _layers(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Network(nn.Module):
    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.actor = _layers(observation_space.shape[0], action_space.n)
        self.critic = _layers(observation_space.shape[0], 1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(obs), self.critic(obs).squeeze(-1)
