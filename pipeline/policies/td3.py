"""Twin delayed DDPG (Fujimoto et al., 2018), for bounded Box actions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema.common import ModelSettings
from pipeline.config.schema.off_policy import TD3Settings
from pipeline.data.batch import Batch
from pipeline.data.trees import Columns, Tree
from pipeline.models.encoders import NetworkInput
from pipeline.models.networks import Critics, mlp
from pipeline.models.optimizers import Optimizer
from pipeline.models.targets import make_target, sync_target
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy, RNNState
from pipeline.policies.common.checks import expect_shape
from pipeline.policies.common.critics import check_q_values, parameters_of, stacked
from pipeline.policies.common.replay_batch import ReplayBatch, weighted_mean
from pipeline.policies.common.td_target import td_target
from pipeline.policies.protocol import Observations

if TYPE_CHECKING:
    from pipeline.fused.guard import Guard


class TD3Policy(Policy):
    """Actions and noise are in [-1, 1]. Layers that actor and critic share are trained by the critic."""

    algorithm = "td3"
    network_signature = (
        "two submodules that hold all its parameters: actor(obs) -> actions before tanh [rows, dims], "
        "and critic(obs, action) -> a tuple with the Q values [rows] of each critic"
    )
    _optimizer_names = ("actor_optimizer", "critic_optimizer")
    _critics = 2
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer

    def _configure(self, settings: TD3Settings) -> None:
        self._settings, self._gamma, self._noise = settings.learn, settings.gamma, settings.noise

    def _stock_network(self, inputs: int, settings: ModelSettings) -> nn.Module:
        actor = mlp(inputs, settings.hidden_sizes, self._action_size, settings.activation)
        critic = Critics(inputs + self._action_size, settings, members=self._critics)
        return nn.ModuleDict({"actor": actor, "critic": critic})

    def _check_network(self, obs: NetworkInput) -> None:
        expect_shape("the actor's output", action := self.model.actor(obs), (DUMMY_ROWS, self._action_size))
        check_q_values(self.model.critic(obs, action.tanh()), (DUMMY_ROWS,), (DUMMY_ROWS, 1))

    def _build_learner(self) -> None:
        of_critic, of_actor = parameters_of(self.model, "critic", "actor")
        self.target_model: Any = make_target(self.model)
        self.actor_optimizer = self._keep_or_make("actor_optimizer", of_actor)
        self.critic_optimizer = self._keep_or_make("critic_optimizer", of_critic)

    def _build_fused(self) -> "Guard | None":
        from pipeline.fused.td3 import FusedTD3

        return FusedTD3(self)

    def _stateful_parts(self) -> dict[str, Any]:
        return {**super()._stateful_parts(), "target_model": self.target_model}

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        return (self.model.actor(obs).tanh(),)

    def _explore(self, actor: ActorFunction, obs: Tree, greedy: bool = False, **kwargs: Any) -> Columns:
        (action,) = actor(obs)
        if not greedy:
            action = (action + self._noise * self._act_rng.standard_normal(action.shape, np.float32)).clip(-1, 1)
        return {"action": self._env_action(action)}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return self._explore(actor, obs, greedy=True)

    @torch.no_grad()
    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        """Return the lowest critic's Q value of the actor's action."""
        inputs = self._seen(obs, state)
        return self._in_reward_units(stacked(self.model.critic(inputs, *self._actor_outputs(inputs))).amin(dim=0).cpu())

    def learn(self, batch: Batch) -> dict[str, Any]:
        """Update the critics once. Every `actor_every` calls, also update the actor and the target networks."""
        sample = self._replayed(batch)
        noise = self._target_noise(len(sample.rows.reward))
        moves_actor = (self._updates + 1) % self._settings.get("actor_every", 1) == 0
        if self.fused:
            metrics = sample.update_fused(self._fused.update, noise, moves_actor, self._settings)
        else:
            metrics = self._autograd_update(sample, noise, moves_actor)
        self._updates += 1
        return metrics

    def _autograd_update(self, sample: ReplayBatch, noise: np.ndarray | None, moves_actor: bool) -> dict[str, Any]:
        batch, weight, settings = sample.rows, sample.weight, self._settings
        with torch.no_grad():
            next_action = self.target_model.actor(batch.next_obs).tanh()
            if noise is not None:
                next_action = (next_action + self._on_device(noise)).clamp(-1, 1)
            next_q = stacked(self.target_model.critic(batch.next_obs, next_action)).amin(dim=0)
            target = td_target(batch, next_q, self._gamma)
        with self._training() as steps:
            q = stacked(self.model.critic(batch.obs, batch.action))
            critic_loss = weighted_mean((q - target).square(), weight).sum()
            steps.step(self.critic_optimizer, critic_loss, settings.max_grad_norm)
            reported = {"critic_loss": critic_loss, "q_value": q.mean()}
            if moves_actor:
                obs = self._once_through_front(batch.obs)
                chosen_q = self.model.critic.eval()(obs, *self._actor_outputs(obs))[0].reshape(-1)
                reported["actor_loss"] = -weighted_mean(chosen_q, weight)
                steps.step(self.actor_optimizer, reported["actor_loss"], settings.max_grad_norm)
            (metrics,) = steps.finish([reported])
        if moves_actor:
            sync_target(self.target_model, self.model, settings.tau)
        return metrics | sample.feedback(None if weight is None else (q - target).abs().mean(dim=0))

    def _target_noise(self, rows: int) -> np.ndarray | None:
        draw = self._learn_rng.standard_normal((rows, self._action_size), np.float32)
        limit = self._settings.target_noise_clip
        return np.asarray((self._settings.target_noise * draw).clip(-limit, limit))
