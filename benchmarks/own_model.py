"""Networks and a loss as a user would write them: in plain torch, and with no thought for speed."""

from typing import Any

from torch import Tensor, nn

from pipeline import Batch
from pipeline.policies import PPOPolicy


def _layers(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Network(nn.Module):
    """The actor and the critic of ppo-cartpole."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.actor = _layers(observation_space.shape[0], action_space.n)
        self.critic = _layers(observation_space.shape[0], 1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(obs), self.critic(obs).squeeze(-1)


class LayerNormQNetwork(nn.Module):
    """The network of dqn-cartpole, with a LayerNorm before each ReLU."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(observation_space.shape[0], 64), nn.LayerNorm(64), nn.ReLU()),
            *(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()),
            nn.Linear(64, action_space.n),
        )

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs)


class Encoder(nn.Module):
    """The first hidden layer of ppo-cartpole, for the actor and the critic to share."""

    def __init__(self, observation_space: Any) -> None:
        super().__init__()
        self.linear = nn.Linear(observation_space.shape[0], 64)

    def forward(self, obs: Tensor) -> Tensor:
        return self.linear(obs).tanh()


class AuxiliaryLossPPO(PPOPolicy):
    """PPO with a penalty on large logits."""

    def loss(self, rows: Batch, clip_ratio: float) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = super().loss(rows, clip_ratio)
        logits, _ = self.model(rows.obs)  # A second pass, because the parent's loss does not hand out its outputs.
        penalty = logits.square().mean()
        return loss + 0.01 * penalty, metrics | {"logit_penalty": penalty}
