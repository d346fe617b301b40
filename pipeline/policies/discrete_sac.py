"""Soft actor-critic for Discrete actions (Christodoulou, 2019), with exact expectations in place of samples."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.batch import Batch
from pipeline.data.trees import Columns, Tree
from pipeline.models.distributions import RULED_OUT, Categorical, masked
from pipeline.models.networks import Critics, mlp
from pipeline.policies.base import DUMMY_ROWS, ActorFunction
from pipeline.policies.common.checks import expect_shape
from pipeline.policies.common.critics import check_q_values
from pipeline.policies.sac import SACPolicy


class DiscreteSACPolicy(SACPolicy):
    algorithm = "discrete_sac"
    network_signature = (
        "two submodules that hold all its parameters: actor(obs) -> logits [rows, actions], "
        "and critic(obs) -> a tuple with the Q values [rows, actions] of each critic"
    )

    def _stock_network(self, inputs: int, settings: Any) -> nn.Module:
        actor = mlp(inputs, settings.hidden_sizes, self._action_size, settings.activation)
        return nn.ModuleDict({"actor": actor, "critic": Critics(inputs, settings, self._action_size)})

    def _check_network(self, obs: Any) -> None:
        expect_shape("logits", self.model.actor(obs), (DUMMY_ROWS, self._action_size))
        check_q_values(self.model.critic(obs), (DUMMY_ROWS, self._action_size))

    def _actor_outputs(self, obs: Any) -> Sequence[Tensor]:
        return (self.model.actor(obs),)

    def _explore(
        self, actor: ActorFunction, obs: Tree, greedy: bool = False, mask: Any = None, **kwargs: Any
    ) -> Columns:
        if greedy:
            return self._exploit(actor, obs, mask)
        return {"action": self._env_action(Categorical().sample([masked(actor(obs)[0], mask)], self._act_rng))}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: Any = None) -> Columns:
        return {"action": self._env_action(masked(actor(obs)[0], mask).argmax(1))}

    @torch.no_grad()
    def value(self, obs: Any, state: Any = None, mask: Any = None) -> Tensor:
        """The lowest critic's Q value of the greedy action."""
        seen = self._seen(obs, state)
        best = masked(self.model.actor(seen).numpy(force=True), self.masks.for_valuing(obs, mask)).argmax(1)
        choice = torch.eye(self._action_size, device=self.device)[best]
        return self._in_reward_units(self._worth(self.model.critic, seen, choice).cpu())

    def _choose(self, obs: Any, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Every action's probability, and the expected log-probability."""
        logp = masked(self.model.actor(obs), mask).log_softmax(dim=1)
        return logp.exp(), (logp.exp() * logp.clamp(min=RULED_OUT)).sum(dim=1)

    def _worth(self, critic: nn.Module, obs: Any, choice: Tensor) -> Tensor:
        return (choice * torch.stack(critic(obs)).amin(dim=0)).sum(dim=1)

    def _q_taken(self, batch: Batch) -> Tensor:
        return torch.stack([q.gather(1, batch.action.long()[:, None])[:, 0] for q in self.model.critic(batch.obs)])

    def _bonus(self, next_logp: Tensor) -> Tensor:
        """Discrete entropy is never negative, so paying for all of it would teach the policy not to finish."""
        return next_logp.mean() - next_logp

    def _entropy_goal(self, mask: Tensor | None) -> Tensor | float:
        """Unless it is set, a share of the most that the allowed actions can have."""
        if self._settings.target_entropy is not None:
            return float(self._settings.target_entropy)
        most = math.log(self._action_size) if mask is None else mask.sum(dim=1).log().mean()
        return most * float(self._settings.entropy_share)
