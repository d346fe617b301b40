"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018), for bounded Box actions."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema.common import ModelSettings
from pipeline.config.schema.off_policy import DiscreteSACSettings, SACSettings, SoftLearn
from pipeline.config.schema.offline import CQLSettings
from pipeline.data.batch import Batch
from pipeline.data.trees import Columns, Tree
from pipeline.models.distributions import LOG_STD_RANGE, Gaussian, squashed_gaussian
from pipeline.models.encoders import NetworkInput
from pipeline.models.networks import Critics, GaussianActor
from pipeline.models.optimizers import Optimizer
from pipeline.models.targets import make_target, sync_target
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy, RNNState
from pipeline.policies.common.critics import check_gaussian_pair, parameters_of, stacked
from pipeline.policies.common.replay_batch import ReplayBatch, optional_column, weighted_mean
from pipeline.policies.common.td_target import td_target
from pipeline.policies.protocol import Observations

if TYPE_CHECKING:
    from pipeline.fused.guard import Guard


class SACPolicy(Policy):
    """The network sees actions in [-1, 1]. Layers that actor and critic share are trained by the critic."""

    algorithm = "sac"
    network_signature = (
        "two submodules that hold all its parameters: actor(obs) -> (mean [rows, dims], log_std [rows, dims]), "
        "and critic(obs, action) -> a tuple with the Q values [rows] of each critic"
    )
    _optimizer_names = ("actor_optimizer", "critic_optimizer", "alpha_optimizer")
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer
    alpha_optimizer: Optimizer
    _settings: SoftLearn

    def _configure(self, settings: SACSettings | DiscreteSACSettings | CQLSettings) -> None:
        self._settings = learn = settings.learn
        self._gamma = settings.gamma
        self._learns_alpha = learn.auto_alpha and learn.alpha > 0
        log_alpha = torch.tensor([math.log(learn.alpha) if learn.alpha else -math.inf], device=self.device)
        self._temperature = nn.ParameterDict({"log_alpha": nn.Parameter(log_alpha)})

    def _stock_network(self, inputs: int, settings: ModelSettings) -> nn.Module:
        actor = GaussianActor(inputs, self._action_size, settings.hidden_sizes, settings.activation)
        return nn.ModuleDict({"actor": actor, "critic": Critics(inputs + self._action_size, settings)})

    def _check_network(self, obs: NetworkInput) -> None:
        check_gaussian_pair(self.model, obs, DUMMY_ROWS, self._action_size)

    def _build_learner(self) -> None:
        of_critic, of_actor = parameters_of(self.model, "critic", "actor")
        self.target_critic = make_target(self.model.critic)
        self.actor_optimizer = self._keep_or_make("actor_optimizer", of_actor)
        self.critic_optimizer = self._keep_or_make("critic_optimizer", of_critic)
        self.alpha_optimizer = self._keep_or_make("alpha_optimizer", list(self._temperature.parameters()))

    def _build_fused(self) -> "Guard | None":
        if self.algorithm != "sac":  # Discrete SAC and CQL have other losses.
            return None
        from pipeline.fused.sac import FusedSAC

        return FusedSAC(self)

    def _stateful_parts(self) -> dict[str, Any]:
        return {**super()._stateful_parts(), "target_critic": self.target_critic, "temperature": self._temperature}

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        mean, log_std = self.model.actor(obs)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def _explore(self, actor: ActorFunction, obs: Tree, greedy: bool = False, **kwargs: Any) -> Columns:
        if greedy:
            return self._exploit(actor, obs)
        return {"action": self._env_action(np.tanh(Gaussian().sample(actor(obs), self._act_rng)))}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return {"action": self._env_action(np.tanh(actor(obs)[0]))}

    @torch.no_grad()
    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        """Return the lowest critic's Q value of the greedy action, which includes future entropy bonuses."""
        inputs = self._seen(obs, state)
        mean, _ = self.model.actor(inputs)
        return self._in_reward_units(stacked(self.model.critic(inputs, torch.tanh(mean))).amin(dim=0).cpu())

    def learn(self, batch: Batch) -> dict[str, Any]:
        """Update the critics, the actor and the temperature once. It uses the same columns as `DQNPolicy.learn`."""
        sample = self._replayed(batch)
        if self.fused:
            noise = self._learn_rng.standard_normal((2, len(sample.rows), self._action_size), np.float32)
            target_entropy = self._entropy_goal(None) if self._learns_alpha else None
            metrics = sample.update_fused(self._fused.update, noise, target_entropy, self._settings)
        else:
            metrics = self._autograd_update(sample)
        self._updates += 1
        return metrics

    def _autograd_update(self, sample: ReplayBatch) -> dict[str, Any]:
        batch, weight = sample.rows, sample.weight
        log_alpha = self._temperature["log_alpha"]
        alpha = log_alpha.detach().exp()
        max_norm = self._settings.max_grad_norm
        with torch.no_grad():
            next_choice, next_logp = self._choose(batch.next_obs, optional_column(batch, "next_action_mask"))
        with self._training() as steps:
            with torch.no_grad():
                next_q = self._worth(self.target_critic, batch.next_obs, next_choice)
                target = td_target(batch, next_q + alpha * self._bonus(next_logp), self._gamma)
            q = self._q_taken(batch)
            critic_loss = 0.5 * weighted_mean((q - target).square(), weight).sum() + self._critic_penalty(batch, q)
            steps.step(self.critic_optimizer, critic_loss, max_norm)

            obs = self._once_through_front(batch.obs)
            choice, logp = self._choose(obs, optional_column(batch, "action_mask"))
            # In eval mode, or batch statistics would learn the actor's actions as if they were data.
            actor_loss = weighted_mean(alpha * logp - self._worth(self.model.critic.eval(), obs, choice), weight)
            steps.step(self.actor_optimizer, actor_loss, max_norm)

            entropy = -weighted_mean(logp.detach(), None if weight is None else weight / weight.mean().clamp(min=1e-30))
            if self._learns_alpha:
                surplus = entropy - self._entropy_goal(optional_column(batch, "action_mask"))
                steps.step(self.alpha_optimizer, log_alpha.sum() * surplus, None)
            losses = {"critic_loss": critic_loss, "actor_loss": actor_loss}
            (metrics,) = steps.finish([losses | {"q_value": q.mean(), "entropy": entropy, "alpha": alpha}])
        sync_target(self.target_critic, self.model.critic, self._settings.tau)
        return metrics | sample.feedback(None if weight is None else (q - target).abs().mean(dim=0))

    def _choose(self, obs: NetworkInput, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Sample an action from the actor, and return it with its log-probability [rows]."""
        mean, log_std = self._actor_outputs(obs)
        noise = self._on_device(self._learn_rng.standard_normal(mean.shape, dtype=np.float32))
        return squashed_gaussian(mean, log_std, noise)

    def _worth(self, critic: nn.Module, obs: NetworkInput, choice: Tensor) -> Tensor:
        """Return the lowest critic's Q value [rows] of what `_choose` has returned."""
        return stacked(critic(obs, choice)).amin(dim=0)

    def _q_taken(self, batch: Batch) -> Tensor:
        """Return the Q values [critics, rows] of the batch's own actions."""
        return stacked(self.model.critic(batch.obs, batch.action))

    def _bonus(self, next_logp: Tensor) -> Tensor:
        """Return the entropy bonus in the critics' target, before it is scaled by the temperature."""
        return -next_logp

    def _critic_penalty(self, batch: Batch, q: Tensor) -> Tensor | float:
        """Return a further term of the critics' loss, which CQL has."""
        return 0.0

    def _entropy_goal(self, mask: Tensor | None) -> Tensor | float:
        """Return the target entropy, toward which the temperature is tuned."""
        return float(-self._action_size if self._settings.target_entropy is None else self._settings.target_entropy)
