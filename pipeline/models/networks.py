"""The stock networks. Their parameter names are part of the checkpoint format."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pipeline.config.schema.common import ModelSettings
from pipeline.config.schema.off_policy import DQNModel
from pipeline.config.schema.offline import BCModel
from pipeline.config.schema.on_policy import PPOModel
from pipeline.models.noisy import NoisyLinear

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU}


def mlp(
    inputs: int, hidden_sizes: Sequence[int], outputs: int, activation: str, linear: type[nn.Linear] = nn.Linear
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden_sizes, outputs]):
        layers += [linear(fan_in, fan_out), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def orthogonal(network: nn.Sequential, output_gain: float) -> nn.Sequential:
    """Initialise the layers orthogonally. A small `output_gain` starts a policy near uniform, whatever its inputs."""
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return network


class Actor(nn.Module):
    """Gives `logits` for discrete choices, a Gaussian's mean and log std for continuous `dimensions`, or all three."""

    def __init__(self, inputs: int, logits: int, dimensions: int, settings: PPOModel | BCModel) -> None:
        super().__init__()
        self.actor = orthogonal(mlp(inputs, settings.hidden_sizes, logits + dimensions, settings.activation), 0.01)
        self.log_std = nn.Parameter(torch.full((dimensions,), float(settings.log_std_init))) if dimensions else None
        self._logits = logits

    def action_distribution(self, obs: Tensor) -> tuple[Tensor, ...]:
        output = self.actor(obs)
        if self.log_std is None:
            return (output,)
        parts = (output[:, : self._logits], output[:, self._logits :]) if self._logits else (output,)
        return (*parts, self.log_std.expand_as(parts[-1]))

    def forward(self, obs: Tensor) -> tuple[Tensor, ...]:
        return self.action_distribution(obs)


class ActorCritic(Actor):
    """An actor and a separate critic, whose value is the last output."""

    def __init__(self, inputs: int, logits: int, dimensions: int, settings: PPOModel | BCModel) -> None:
        super().__init__(inputs, logits, dimensions, settings)
        self.critic = orthogonal(mlp(inputs, settings.hidden_sizes, 1, settings.activation), output_gain=1.0)

    def forward(self, obs: Tensor) -> tuple[Tensor, ...]:
        return (*self.action_distribution(obs), self.critic(obs).squeeze(-1))


class QNetwork(nn.Module):
    """Gives Q values [rows, actions], or with `atoms`, their distributions [rows, actions, atoms].

    With `dueling`, the last layer gives the state's value and then the advantages.
    """

    def __init__(self, inputs: int, actions: int, settings: DQNModel, atoms: int | None = None) -> None:
        super().__init__()
        self.dueling, self._atoms = settings.dueling, atoms
        outputs, linear = (actions + self.dueling) * (atoms or 1), NoisyLinear if settings.noisy else nn.Linear
        self.layers = mlp(inputs, settings.hidden_sizes, outputs, settings.activation, linear)

    def forward(self, obs: Tensor) -> Tensor:
        output: Tensor = self.layers(obs)
        if self._atoms is not None:
            output = output.unflatten(1, (-1, self._atoms))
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


class Critics(nn.Module):
    """An ensemble of Q networks. Each gives an action's Q value [rows], or without an action, [rows, outputs]."""

    def __init__(self, inputs: int, settings: ModelSettings, outputs: int = 1, members: int = 2) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            mlp(inputs, settings.hidden_sizes, outputs, settings.activation) for _ in range(members)
        )
        self._as_built = list(self.members.modules())

    def forward(self, obs: Tensor, action: Tensor | None = None) -> tuple[Tensor, ...]:
        inputs = obs if action is None else torch.cat([obs, action], dim=1)
        # On a CPU, stacking the weights costs what the saved calls gain.
        is_batched = not inputs.is_cpu and inputs.ndim == 2 and self._are_twins()
        outputs = self._batched(inputs) if is_batched else tuple(member(inputs) for member in self.members)
        return outputs if action is None else tuple(output.squeeze(-1) for output in outputs)

    def _batched(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run all members together, with one batched matrix product for each layer."""
        values = inputs.expand(len(self.members), -1, -1)
        for layers in self._depths():
            if type(layers[0]) is nn.Linear:
                weights, biases = (
                    torch.stack([getattr(layer, name) for layer in layers]) for name in ("weight", "bias")
                )
                values = torch.baddbmm(biases[:, None], values, weights.mT)
            else:
                values = layers[0](values)
        return values.unbind()

    def _are_twins(self) -> bool:
        """Check that there are several members, and that the user has not hooked, patched or replaced a layer."""
        modules = list(self.members.modules())
        for each in modules:
            hooks = each._forward_hooks, each._forward_pre_hooks, each._backward_hooks, each._backward_pre_hooks
            if any(hooks) or "forward" in vars(each):
                return False
        return len(self.members) > 1 and modules == self._as_built

    def _depths(self) -> Iterator[tuple[nn.Module, ...]]:
        return zip(*(member.children() for member in self.members), strict=True)
