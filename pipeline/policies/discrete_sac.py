"""Soft actor-critic for Discrete actions (Christodoulou, 2019), with exact expectations in place of samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema.common import ModelSettings
from pipeline.config.schema.off_policy import DiscreteSACLearn
from pipeline.data.batch import Batch
from pipeline.data.trees import Columns, Tree
from pipeline.models.distributions import RULED_OUT, Categorical, masked
from pipeline.models.encoders import NetworkInput
from pipeline.models.networks import Critics, mlp
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, RNNState
from pipeline.policies.common.checks import expect_shape
from pipeline.policies.common.critics import check_q_values
from pipeline.policies.protocol import Observations
from pipeline.policies.sac import SACPolicy


class DiscreteSACPolicy(SACPolicy):
    algorithm = "discrete_sac"
    network_signature = (
        "two submodules that hold all its parameters: actor(obs) -> logits [rows, actions], "
        "and critic(obs) -> a tuple with the Q values [rows, actions] of each critic"
    )
    _settings: DiscreteSACLearn

    def _stock_network(self, inputs: int, settings: ModelSettings) -> nn.Module:
        actor = mlp(inputs, settings.hidden_sizes, self._action_size, settings.activation)
        return nn.ModuleDict({"actor": actor, "critic": Critics(inputs, settings, self._action_size)})

    def _check_network(self, obs: NetworkInput) -> None:
        expect_shape("logits", self.model.actor(obs), (DUMMY_ROWS, self._action_size))
        check_q_values(self.model.critic(obs), (DUMMY_ROWS, self._action_size))

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        return (self.model.actor(obs),)

    def _explore(
        self, actor: ActorFunction, obs: Tree, greedy: bool = False, mask: np.ndarray | None = None, **kwargs: Any
    ) -> Columns:
        if greedy:
            return self._exploit(actor, obs, mask)
        return {"action": self._env_action(Categorical().sample([masked(actor(obs)[0], mask)], self._act_rng))}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return {"action": self._env_action(masked(actor(obs)[0], mask).argmax(1))}

    @torch.no_grad()
    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        """Return the lowest critic's Q value of the greedy action."""
        inputs = self._seen(obs, state)
        best = masked(self.model.actor(inputs).numpy(force=True), self.masks.for_valuing(obs, mask)).argmax(1)
        choice = torch.eye(self._action_size, device=self.device)[best]
        return self._in_reward_units(self._worth(self.model.critic, inputs, choice).cpu())

    def _choose(self, obs: NetworkInput, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return every action's probability, and the expected log-probability."""
        logp = masked(self.model.actor(obs), mask).log_softmax(dim=1)
        return logp.exp(), (logp.exp() * logp.clamp(min=RULED_OUT)).sum(dim=1)

    def _worth(self, critic: nn.Module, obs: NetworkInput, choice: Tensor) -> Tensor:
        return (choice * torch.stack(critic(obs)).amin(dim=0)).sum(dim=1)

    def _q_taken(self, batch: Batch) -> Tensor:
        return torch.stack([q.gather(1, batch.action.long()[:, None])[:, 0] for q in self.model.critic(batch.obs)])

    def _bonus(self, next_logp: Tensor) -> Tensor:
        """Centre the entropy bonus on the batch's mean.

        Discrete entropy is never negative, so the whole of it would reward the policy for not ending its episodes.
        """
        return next_logp.mean() - next_logp

    def _entropy_goal(self, mask: Tensor | None) -> Tensor | float:
        """Return `target_entropy` if it is set, and else a share of the allowed actions' largest entropy."""
        if self._settings.target_entropy is not None:
            return float(self._settings.target_entropy)
        most = math.log(self._action_size) if mask is None else mask.sum(dim=1).log().mean()
        return most * float(self._settings.entropy_share)
