"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018), for bounded Box actions."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config import Count, CriticLearn, CriticModel, OffPolicySettings, ScheduledReal, Size, ValueLearn, Weight
from pipeline.data.batch import Batch
from pipeline.kernel.errors import ConfigError
from pipeline.models import (
    LOG_STD_RANGE,
    Critics,
    GaussianActor,
    NetworkInput,
    Optimizer,
    TensorOrArray,
    eval_mode,
    expect_q_values,
    expect_tuple,
    make_target,
    parameters_of,
    row_weights,
    squashed_gaussian,
    stacked,
    sync_target,
    tanh,
    td_target,
    weighted_mean,
)
from pipeline.policies.base import Policy, takes_arrays


def soft_q_loss(q: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """Compute the paper's J_Q = mean((Q(s, a) - target)^2) / 2, summed over the critics. `q` is [critics, rows]."""
    return 0.5 * weighted_mean((q - target).square(), weight).sum()


def soft_actor_loss(q: Tensor, logp: Tensor, alpha: Tensor, weight: Tensor | None) -> Tensor:
    """Compute the paper's J_pi = mean(alpha * log pi(a | s) - Q(s, a)), of the actor's actions. Both are [rows]."""
    return weighted_mean(alpha * logp - q, weight)


def critic_metrics(loss: Tensor, q: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Report a step of the critics, from their Q values [critics, rows] and the target [rows]."""
    return {"critic_loss": loss, "q_value": q.mean(), "td_error": (q - target).abs().mean(dim=0)}


class TemperatureLearn(ValueLearn):
    """The keys of `policy.learn` for SAC's relatives, whether or not they have target networks."""

    alpha: Weight = 1.0
    """The initial temperature, which is the weight of the entropy bonus. 0 turns that bonus off."""
    auto_alpha: bool = True
    """Whether the temperature is learned."""
    target_entropy: ScheduledReal | None = None
    """The entropy toward which the temperature is tuned. `None` means minus the number of action dimensions, and in
    xqc half of that. In discrete_sac, it follows `policy.learn.entropy_share`."""
    backup_entropy: bool = True
    """Whether the critics' target includes the entropy bonus."""
    target_critics: Size | None = None
    """The number of critics, drawn anew for each update, that make the target, as in REDQ. `None` means all."""
    actor_q: Literal["min", "mean"] = "min"
    """Whether the actor maximises the lowest of the critics' Q values, or their mean."""
    actor_every: Size = 1
    """The number of updates of the critics for each update of the actor. SAC's temperature and TD3's target networks
    are updated with the actor."""


class SoftLearn(TemperatureLearn, CriticLearn):
    """The keys of `policy.learn` for an algorithm that has a temperature and target networks."""

    target_dropout: bool = False
    """Whether `policy.model.dropout` stays on in the target critics, as in DroQ."""


class SACPolicy(Policy):
    """Soft actor-critic (SAC) learns from replay to maximise the return plus an entropy bonus.

    Layers that actor and critic share are trained by the critic.
    """

    class Settings(OffPolicySettings):
        random_collect_size: Count = 100

        class Model(CriticModel, OffPolicySettings.Model):
            hidden_sizes: list[Size] = [256, 256]

        class Learn(SoftLearn, OffPolicySettings.Learn):
            pass

    algorithm = "sac"
    action_kinds = ("bounded_box",)
    fixed_keys: ClassVar[tuple[str, ...]] = ("policy.learn.alpha",)
    learner_only = ("target_critic", "temperature")
    network_signature = (
        "two submodules that hold all its parameters: actor(obs) -> (mean [rows, dims], log_std [rows, dims]), "
        "and critic(obs, action) -> a tuple with the Q values [rows] of each critic"
    )
    entropy_per_dimension = -1.0  # What the temperature aims for, unless `target_entropy` is set.
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer
    alpha_optimizer: Optimizer

    def setup(self) -> None:
        drawn, model = self.settings.learn.target_critics, self.settings.model
        if drawn and drawn > model.critics and not (model.network or self.network_was_passed):
            raise ConfigError(
                f"policy.learn.target_critics: {drawn} can't be drawn from {model.critics}. "
                "Lower it, or raise policy.model.critics."
            )
        log_alpha = math.log(alpha) if (alpha := self.settings.learn.alpha) else -math.inf
        self.temperature = nn.ParameterDict({"log_alpha": nn.Parameter(torch.tensor([log_alpha], device=self.device))})

    def build_model(self, inputs: int, settings: Settings.Model) -> dict[str, nn.Module]:
        actor = GaussianActor(inputs, self.action_size, settings)
        return {"actor": actor, "critic": Critics(inputs + self.action_size, settings)}

    def check_model(self, obs: NetworkInput, rows: int) -> None:
        expect_tuple(outputs := self.model.actor(obs), "mean", "log_std")
        self.distribution.check(outputs, rows)
        expect_q_values(self.model.critic(obs, outputs[0].tanh()), (rows,), (rows, 1))

    def build_learner(self) -> None:
        of_critic, of_actor = parameters_of(self.model, "critic", "actor")
        if "tau" in self.settings.learn:  # CrossQ has no target.
            self.target_critic = make_target(self.model.critic, dropout=self.settings.learn.target_dropout)
        self.actor_optimizer = self.make_optimizer(of_actor)
        self.critic_optimizer = self.make_optimizer(of_critic, self.settings.learn.get("critic_lr"))
        self.alpha_optimizer = self.make_optimizer(self.temperature.parameters(), plain_adam=True)

    def actor_outputs(self, obs: NetworkInput) -> tuple[Tensor, Tensor]:
        mean, log_std = self.model.actor(obs)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    @takes_arrays
    def best_action(self, outputs: Sequence[TensorOrArray], mask: TensorOrArray | None) -> TensorOrArray:
        return tanh(outputs[0])

    @takes_arrays
    def explore(
        self, outputs: Sequence[TensorOrArray], mask: None, draws: TensorOrArray | None = None, **kwargs: object
    ) -> TensorOrArray:
        raw: TensorOrArray = super().explore(outputs, mask, draws)
        return tanh(raw)

    def critic_values(self, obs: NetworkInput, action: Tensor) -> Tensor:
        """Return the Q values [critics, rows] of these actions."""
        return stacked(self.model.critic(obs, action))

    def state_value(self, obs: NetworkInput, mask: Tensor | None) -> Tensor:
        """Return the critics' Q value of the greedy action, which includes future entropy bonuses."""
        return self.for_actor(self.critic_values(obs, self.model.actor(obs)[0].tanh()))

    def update_arguments(self, rows: int) -> dict[str, np.ndarray]:
        next_noise, noise = self.learn_rng.standard_normal((2, rows, self.action_size), np.float32)
        return {"next_noise": next_noise, "noise": noise}

    def update(self, batch: Batch, next_noise: Tensor, noise: Tensor, **for_critic_loss: Tensor) -> dict[str, Tensor]:
        """Update the critics once, and when they are due, the actor and the temperature."""
        settings, alpha = self.settings.learn, self.temperature["log_alpha"].detach().exp()
        with torch.no_grad(), eval_mode(self.model):
            next_action, next_logp = squashed_gaussian(*self.actor_outputs(batch.next_obs), noise=next_noise)
        next_bonus = -alpha * next_logp if settings.backup_entropy else torch.zeros_like(next_logp)
        metrics = self.update_critics(batch, next_action, next_bonus, **for_critic_loss)
        if (self.updates + 1) % settings.actor_every == 0:
            metrics |= self.update_actor(batch, noise, alpha)
        return metrics | {"alpha": alpha}

    def update_critics(
        self, batch: Batch, next_action: Tensor, next_bonus: Tensor, **for_critic_loss: Tensor
    ) -> dict[str, Tensor]:
        """Step the critics toward the reward plus the value of `next_action` with its entropy bonus [rows]."""
        with torch.no_grad():
            next_q = self.for_target(stacked(self.target_critic(batch.next_obs, next_action))).amin(dim=0)
            target = td_target(batch, next_q + next_bonus, self.settings.gamma)
        q = self.critic_values(batch.obs, batch.action)
        self.gradient_step(self.critic_optimizer, loss := self.critic_loss(batch, q, target, **for_critic_loss))
        return critic_metrics(loss, q, target)

    def update_actor(self, batch: Batch, noise: Tensor, alpha: Tensor) -> dict[str, Tensor]:
        """Step the actor up the critics' values and its own entropy, and then tune the temperature."""
        weight = row_weights(batch)
        with eval_mode(self.model.critic):  # Or batch statistics would learn the actor's actions as if they were data.
            with torch.no_grad():
                obs = self.encode(batch.obs)
            action, logp = squashed_gaussian(*self.actor_outputs(obs), noise=noise)
            loss = soft_actor_loss(self.for_actor(self.critic_values(obs, action)), logp, alpha, weight)
        self.gradient_step(self.actor_optimizer, loss)
        entropy = self.update_temperature(logp, weight, self.entropy_per_dimension * self.action_size)
        return {"actor_loss": loss, "entropy": entropy}

    def for_target(self, outputs: Tensor) -> Tensor:
        """Keep `target_critics` random ones of the critics' outputs [critics, ...], or else all."""
        if (count := self.settings.learn.target_critics) is None:
            return outputs
        return outputs.index_select(0, torch.randperm(len(outputs), device=outputs.device)[:count])

    def for_actor(self, q: Tensor) -> Tensor:
        """Reduce the Q values [critics, ...] to those that the actor climbs."""
        return q.amin(dim=0) if self.settings.learn.actor_q == "min" else q.mean(dim=0)

    def critic_loss(self, batch: Batch, q: Tensor, target: Tensor) -> Tensor:
        """Compute the critics' loss from the Q values [critics, rows] of the batch's actions and the target [rows]."""
        return soft_q_loss(q, target, row_weights(batch))

    def update_temperature(self, logp: Tensor, weight: Tensor | None, usual_entropy: Tensor | float) -> Tensor:
        """Tune the temperature toward `target_entropy`, or else toward the usual entropy. Return the entropy."""
        settings = self.settings.learn
        entropy = -weighted_mean(logp.detach(), None if weight is None else weight / weight.mean().clamp(min=1e-30))
        if settings.auto_alpha and settings.alpha > 0:
            target = settings.target_entropy
            surplus = entropy - (usual_entropy if target is None else self.scheduled(target))
            self.gradient_step(self.alpha_optimizer, self.temperature["log_alpha"].sum() * surplus, clip=False)
        return entropy

    def update_targets(self) -> None:
        sync_target(self.target_critic, self.model.critic, self.settings.learn.tau)
