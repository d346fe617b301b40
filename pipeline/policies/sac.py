"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018), for bounded Box actions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.batch import Batch
from pipeline.errors import ConfigError
from pipeline.models.distributions import Gaussian, squashed_gaussian
from pipeline.models.networks import ActorTwinCritic
from pipeline.models.optim import Optimizer, descend
from pipeline.models.target import make_target, sync_target
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy
from pipeline.policies.checks import expect_shape, expect_tuple
from pipeline.policies.targets import as_single_steps, row_weights, td_target, weighted_mean
from pipeline.trees import Columns, Tree

LOG_STD_RANGE = (-20.0, 2.0)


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

    def _configure(self, settings: Any) -> None:
        self._settings = learn = settings.learn
        self._gamma = settings.gamma
        self._target_entropy = -self._action_size if learn.target_entropy is None else learn.target_entropy
        self._learns_alpha = learn.auto_alpha and learn.alpha > 0
        log_alpha = torch.tensor([math.log(learn.alpha) if learn.alpha else -math.inf], device=self.device)
        self._temperature = nn.ParameterDict({"log_alpha": nn.Parameter(log_alpha)})

    def _stock_network(self, inputs: int, settings: Any) -> nn.Module:
        return ActorTwinCritic(inputs, self._action_size, settings.hidden_sizes, settings.activation)

    def _check_network(self, obs: Any) -> None:
        outputs = self.model.actor(obs)
        expect_tuple(outputs, "mean", "log_std")
        expect_shape("mean", outputs[0], (DUMMY_ROWS, self._action_size))
        expect_shape("log_std", outputs[1], outputs[0].shape, (self._action_size,))
        q_values = self.model.critic(obs, torch.tanh(outputs[0]))
        if not isinstance(q_values, tuple | list):
            raise TypeError("the critic did not return a tuple, such as (q1, q2)")
        for q in q_values:
            expect_shape("a Q value", q, (DUMMY_ROWS,), (DUMMY_ROWS, 1))

    def _build_learner(self) -> None:
        of_critic = list(self.model.critic.parameters())
        taken = set(of_critic)
        of_actor = [parameter for parameter in self.model.actor.parameters() if parameter not in taken]
        taken.update(of_actor)
        if orphans := [name for name, parameter in self.model.named_parameters() if parameter not in taken]:
            raise ConfigError(f"policy.model: {orphans[0]} would never be trained. Move it into .actor or .critic.")
        self.target_critic = make_target(self.model.critic)
        self.actor_optimizer = self._keep_or_make("actor_optimizer", of_actor)
        self.critic_optimizer = self._keep_or_make("critic_optimizer", of_critic)
        self.alpha_optimizer = self._keep_or_make("alpha_optimizer", list(self._temperature.parameters()))

    def _stateful_parts(self) -> dict[str, Any]:
        return {**super()._stateful_parts(), "target_critic": self.target_critic, "temperature": self._temperature}

    def _actor_outputs(self, obs: Any) -> Sequence[Tensor]:
        mean, log_std = self.model.actor(obs)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def _explore(self, actor: ActorFunction, obs: Tree, greedy: bool = False, **kwargs: Any) -> Columns:
        if greedy:
            return self._exploit(actor, obs)
        return {"action": self._env_action(np.tanh(Gaussian().sample(actor(obs), self._act_rng)))}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return {"action": self._env_action(np.tanh(actor(obs)[0]))}

    @torch.no_grad()
    def value(self, obs: Any) -> Tensor:
        """The lowest critic's Q value of the greedy action, which includes future entropy bonuses."""
        obs = self._model_input(obs)
        mean, _ = self.model.actor(obs)
        return self._in_reward_units(_stacked(self.model.critic(obs, torch.tanh(mean))).amin(dim=0).cpu())

    def learn(self, batch: Batch) -> dict[str, Any]:
        """One update of critics, actor and temperature. Heeds the same columns as `DQNPolicy.learn`."""
        batch = self._learner_input(as_single_steps(batch))
        rows, batch = len(batch), self._own_part(batch)
        weight = row_weights(batch)
        log_alpha = self._temperature["log_alpha"]
        alpha = math.exp(log_alpha.item())
        max_norm = self._settings.max_grad_norm
        with torch.no_grad():
            next_action, next_logp = self._sample(batch.next_obs)
        with self._training():
            with torch.no_grad():
                next_q = _stacked(self.target_critic(batch.next_obs, next_action)).amin(dim=0)
                target = td_target(batch, next_q - alpha * next_logp, self._gamma)
            q = _stacked(self.model.critic(batch.obs, batch.action))
            critic_loss = 0.5 * weighted_mean((q - target).square(), weight).sum()
            descend(self.critic_optimizer, critic_loss, max_norm, self.learners)

            action, logp = self._sample(batch.obs)
            # In eval mode, or batch statistics would learn the actor's actions as if they were data.
            chosen_q = _stacked(self.model.critic.eval()(batch.obs, action)).amin(dim=0)
            actor_loss = weighted_mean(alpha * logp - chosen_q, weight)
            descend(self.actor_optimizer, actor_loss, max_norm, self.learners)

            entropy = -weighted_mean(logp, None if weight is None else weight / weight.mean().clamp(min=1e-30)).item()
            if self._learns_alpha:
                descend(self.alpha_optimizer, log_alpha.sum() * (entropy - self._target_entropy), None, self.learners)
        sync_target(self.target_critic, self.model.critic, self._settings.tau)
        self._updates += 1
        return {
            "critic_loss": critic_loss.item(),
            "actor_loss": actor_loss.item(),
            "q_value": q.mean().item(),
            "entropy": entropy,
            "alpha": alpha,
            **(
                {} if weight is None else {"td_error": self._of_all_rows((q.detach() - target).abs().mean(dim=0), rows)}
            ),
        }

    def _sample(self, obs: Any) -> tuple[Tensor, Tensor]:
        mean, log_std = self._actor_outputs(obs)
        noise = torch.from_numpy(self._learn_rng.standard_normal(mean.shape, dtype=np.float32)).to(self.device)
        return squashed_gaussian(mean, log_std, noise)


def _stacked(q_values: tuple[Tensor, ...]) -> Tensor:
    """[critics, rows]"""
    return torch.stack([q.reshape(-1) for q in q_values])
