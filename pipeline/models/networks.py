"""The stock networks. Their parameter names are part of the checkpoint format."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU}


def mlp(inputs: int, hidden_sizes: Sequence[int], outputs: int, activation: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden_sizes, outputs]):
        layers += [nn.Linear(fan_in, fan_out), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def orthogonal(network: nn.Sequential, output_gain: float) -> nn.Sequential:
    """A small `output_gain` starts a policy near uniform, whatever the scale of its inputs."""
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return network


class ActorCritic(nn.Module):
    """Separate actor and critic. Gives logits, or with `log_std_init` a Gaussian's mean and log std."""

    def __init__(
        self, inputs: int, outputs: int, hidden_sizes: Sequence[int], activation: str, log_std_init: float | None
    ) -> None:
        super().__init__()
        self.actor = orthogonal(mlp(inputs, hidden_sizes, outputs, activation), output_gain=0.01)
        self.critic = orthogonal(mlp(inputs, hidden_sizes, 1, activation), output_gain=1.0)
        self.log_std = None if log_std_init is None else nn.Parameter(torch.full((outputs,), log_std_init))

    def action_distribution(self, obs: Tensor) -> tuple[Tensor, ...]:
        output = self.actor(obs)
        return (output,) if self.log_std is None else (output, self.log_std.expand_as(output))

    def forward(self, obs: Tensor) -> tuple[Tensor, ...]:
        return (*self.action_distribution(obs), self.critic(obs).squeeze(-1))


class QNetwork(nn.Module):
    """With `dueling`, output 0 of the last layer is the state's value and the rest are advantages."""

    def __init__(self, inputs: int, actions: int, hidden_sizes: Sequence[int], activation: str, dueling: bool) -> None:
        super().__init__()
        self.layers = mlp(inputs, hidden_sizes, actions + dueling, activation)
        self.dueling = dueling

    def forward(self, obs: Tensor) -> Tensor:
        output: Tensor = self.layers(obs)
        if not self.dueling:
            return output
        value, advantage = output[:, :1], output[:, 1:]
        return value + advantage - advantage.mean(dim=1, keepdim=True)


class GaussianActor(nn.Module):
    def __init__(self, inputs: int, actions: int, hidden_sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.layers = mlp(inputs, hidden_sizes, 2 * actions, activation)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.layers(obs).chunk(2, dim=1)
        return mean, log_std


class TwinCritic(nn.Module):
    def __init__(self, inputs: int, actions: int, hidden_sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.members = nn.ModuleList(mlp(inputs + actions, hidden_sizes, 1, activation) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        joined = torch.cat([obs, action], dim=1)
        return tuple(member(joined).squeeze(-1) for member in self.members)


class ActorTwinCritic(nn.Module):
    def __init__(self, inputs: int, actions: int, hidden_sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.actor = GaussianActor(inputs, actions, hidden_sizes, activation)
        self.critic = TwinCritic(inputs, actions, hidden_sizes, activation)
