"""Categorical DQN (Bellemare et al., 2017): a distribution of returns over fixed atoms."""

import torch
from torch import Tensor

from pipeline.config.schema.off_policy import C51Settings
from pipeline.data.batch import Batch
from pipeline.policies.common.td_target import td_target
from pipeline.policies.dqn import DQNPolicy


class C51Policy(DQNPolicy):
    algorithm = "c51"
    network_signature = "forward(obs) -> logits [rows, actions, atoms]"

    def _configure(self, settings: C51Settings) -> None:  # type: ignore[override]
        super()._configure(settings)
        self._support = torch.linspace(settings.v_min, settings.v_max, settings.atoms, device=self.device)

    def _expected(self, output: Tensor) -> Tensor:
        return output.softmax(dim=-1) @ self._support

    def _row_losses(self, batch: Batch, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Return the KL divergence from the projected target, as both the loss and the TD error."""
        returns = td_target(batch, self._support[:, None].expand(-1, len(taken)), self._settings.gamma).T
        target = projected(returns, following.softmax(dim=1), self._support)
        divergence = (torch.xlogy(target, target) - target * taken.log_softmax(dim=1)).sum(dim=1)
        return divergence, divergence


def projected(returns: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Split each return's probability between the two nearest atoms. All but `support` are [rows, atoms]."""
    position = ((returns - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    below = position.floor().clamp(max=len(support) - 2)
    to_above = probabilities * (position - below)
    result = torch.zeros_like(probabilities).scatter_add_(1, below.long(), probabilities - to_above)
    return result.scatter_add_(1, below.long() + 1, to_above)
