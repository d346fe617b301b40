"""Implicit Q-learning (Kostrikov et al., 2022): offline, and never asks the critic about an action outside the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema.common import ModelSettings
from pipeline.config.schema.offline import IQLSettings
from pipeline.data.batch import Batch
from pipeline.data.trees import Columns, Tree
from pipeline.models.distributions import Gaussian
from pipeline.models.encoders import NetworkInput
from pipeline.models.networks import Critics, GaussianActor, mlp
from pipeline.models.optimizers import Optimizer
from pipeline.models.targets import make_target, sync_target
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy, RNNState
from pipeline.policies.common.checks import expect_shape
from pipeline.policies.common.critics import check_gaussian_pair, parameters_of, stacked
from pipeline.policies.common.replay_batch import weighted_mean
from pipeline.policies.common.td_target import td_target
from pipeline.policies.protocol import Observations

_LOG_STD_RANGE = (-5.0, 2.0)


class IQLPolicy(Policy):
    algorithm = "iql"
    network_signature = "SAC's submodules actor and critic, and a third: baseline(obs) -> the state's value [rows]"
    _optimizer_names = ("actor_optimizer", "critic_optimizer")
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer

    def _configure(self, settings: IQLSettings) -> None:
        self._settings, self._gamma = settings.learn, settings.gamma

    def _stock_network(self, inputs: int, settings: ModelSettings) -> nn.Module:
        return nn.ModuleDict(
            {
                "actor": GaussianActor(inputs, self._action_size, settings.hidden_sizes, settings.activation),
                "critic": Critics(inputs + self._action_size, settings),
                "baseline": mlp(inputs, settings.hidden_sizes, 1, settings.activation),
            }
        )

    def _check_network(self, obs: NetworkInput) -> None:
        check_gaussian_pair(self.model, obs, DUMMY_ROWS, self._action_size)
        expect_shape("the baseline", self.model.baseline(obs), (DUMMY_ROWS,), (DUMMY_ROWS, 1))

    def _build_learner(self) -> None:
        of_critic, of_baseline, of_actor = parameters_of(self.model, "critic", "baseline", "actor")
        self.target_critic = make_target(self.model.critic)
        self.actor_optimizer = self._keep_or_make("actor_optimizer", of_actor)
        self.critic_optimizer = self._keep_or_make("critic_optimizer", of_critic + of_baseline)

    def _stateful_parts(self) -> dict[str, Any]:
        return {**super()._stateful_parts(), "target_critic": self.target_critic}

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        mean, log_std = self.model.actor(obs)
        return mean.tanh(), log_std.clamp(*_LOG_STD_RANGE).expand_as(mean)

    def _explore(self, actor: ActorFunction, obs: Tree, greedy: bool = False, **kwargs: Any) -> Columns:
        return {"action": self._env_action(actor(obs)[0] if greedy else Gaussian().sample(actor(obs), self._act_rng))}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return self._explore(actor, obs, greedy=True)

    @torch.no_grad()
    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        return self._in_reward_units(self.model.baseline(self._model_input(obs)).reshape(-1).cpu())

    def learn(self, batch: Batch) -> dict[str, Any]:
        """Fit the baseline to an upper expectile of Q, and clone the data's actions, weighted by their advantages."""
        sample = self._replayed(batch)
        batch, weight, settings = sample.rows, sample.weight, self._settings
        with torch.no_grad():
            target_q = stacked(self.target_critic(batch.obs, batch.action)).amin(dim=0)
            target = td_target(batch, self.model.baseline(batch.next_obs).reshape(-1), self._gamma)
        with self._training() as steps:
            adv = target_q - self.model.baseline(batch.obs).reshape(-1)
            value_loss = weighted_mean(
                torch.where(adv > 0, settings.expectile, 1 - settings.expectile) * adv**2, weight
            )
            q = stacked(self.model.critic(batch.obs, batch.action))
            critic_loss = weighted_mean((q - target).square(), weight).sum()
            steps.step(self.critic_optimizer, value_loss + critic_loss, settings.max_grad_norm)

            outputs = self._actor_outputs(self._once_through_front(batch.obs))
            logp, _ = Gaussian().log_prob_and_entropy(outputs, batch.action)
            preference = (settings.beta * adv.detach()).exp().clamp(max=settings.max_weight)
            actor_loss = -weighted_mean(preference * logp, weight)
            steps.step(self.actor_optimizer, actor_loss, settings.max_grad_norm)
            losses = {"critic_loss": critic_loss, "value_loss": value_loss, "actor_loss": actor_loss}
            (metrics,) = steps.finish([losses | {"q_value": q.mean()}])
        sync_target(self.target_critic, self.model.critic, settings.tau)
        self._updates += 1
        return metrics | sample.feedback((q - target).abs().mean(dim=0))
