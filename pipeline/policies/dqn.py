"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, dueling, noisy nets and n-step returns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema.off_policy import DQNModel, DQNSettings
from pipeline.data.batch import Batch, to_arrays
from pipeline.data.trees import Columns, Tree
from pipeline.kernel.errors import log
from pipeline.models.distributions import masked
from pipeline.models.encoders import NetworkInput
from pipeline.models.networks import QNetwork
from pipeline.models.noisy import noise
from pipeline.models.optimizers import Optimizer
from pipeline.models.targets import make_target, sync_target
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy, RNNState
from pipeline.policies.common.checks import expect_shape
from pipeline.policies.common.replay_batch import is_plain_sample, optional_column, row_weights, weighted_mean
from pipeline.policies.common.td_target import td_target
from pipeline.policies.protocol import Observations
from pipeline.system.seeding import UniformStream

if TYPE_CHECKING:
    from pipeline.fused.guard import Guard


class DQNPolicy(Policy):
    algorithm = "dqn"
    network_signature = "forward(obs) -> Q values [rows, actions]"
    optimizer: Optimizer

    def _configure(self, settings: DQNSettings) -> None:
        self._settings = settings
        self._exploration = UniformStream(self.cfg.seed, "exploration")
        self._should_warn = isinstance(settings.eps, Mapping)
        eps: Any = settings.eps  # A number, or a schedule's dict.
        self._final_eps: float = eps["end"] if isinstance(eps, Mapping) else eps
        self._is_noisy = settings.model.get("noisy", False)
        self._atoms: int | None = settings.get("atoms")

    def _stock_network(self, inputs: int, settings: DQNModel) -> nn.Module:
        return QNetwork(inputs, self._action_size, settings, self._atoms)

    def _check_network(self, obs: NetworkInput) -> None:
        shape = (DUMMY_ROWS, self._action_size, *([self._atoms] if self._atoms else []))
        expect_shape("the output", self.model(obs), shape)

    def _build_learner(self) -> None:
        self.target_model = make_target(self.model)
        self.optimizer = self._keep_or_make("optimizer", list(self.model.parameters()))

    def _build_fused(self) -> "Guard | None":
        if self._is_noisy or self._atoms:
            return None
        from pipeline.fused.dqn import FusedDQN

        return FusedDQN(self, _STOCK_LOSS)

    def _stateful_parts(self) -> dict[str, Any]:
        return {**super()._stateful_parts(), "target_model": self.target_model, "exploration": self._exploration}

    def _expected(self, output: Tensor) -> Tensor:
        """Reduce the network's output to Q values [rows, actions]."""
        return output

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        return (self._expected(self.model(obs)).argmax(dim=1),)

    def _explore(
        self,
        actor: ActorFunction,
        obs: Tree,
        eps: float | None = None,
        greedy: bool = False,
        mask: np.ndarray | None = None,
        **kwargs: Any,
    ) -> Columns:
        """Act epsilon-greedily. `eps_greedy_handler` supplies `eps`; without it, the schedule's final value holds."""
        if self._is_noisy and not greedy:
            with noise(self._act_rng, self.model):
                action = self._best(actor, obs, mask)
        else:
            action = actor(obs)[0] if mask is None else self._best(actor, obs, mask)
        if greedy:
            eps = 0.0
        elif eps is None:
            eps = self._final_eps
            if self._should_warn:
                self._should_warn = False
                log.warning("DQN explores at its final epsilon, %g, throughout. Add eps_greedy_handler(cfg).", eps)
        for row in range(len(action)):
            if (draw := self._exploration.next()) < eps:  # Below eps, draw / eps is uniform, and picks the action.
                allowed = range(self._action_size) if mask is None else np.flatnonzero(mask[row])
                action[row] = allowed[int(draw / min(eps, 1.0) * len(allowed))]
        return {"action": self._env_action(action)}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return {"action": self._env_action(self._best(actor, obs, mask))}

    def _best(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None) -> np.ndarray:
        return actor(obs)[0] if mask is None else masked(self._q_values(self._model_input(obs)), mask).argmax(1)

    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        q_values = masked(self._q_values(self._seen(obs, state)), self.masks.for_valuing(obs, mask))
        return self._in_reward_units(torch.from_numpy(q_values.max(axis=1)))

    @torch.no_grad()
    def _q_values(self, seen: NetworkInput) -> np.ndarray:
        return self._expected(self.model(seen)).numpy(force=True)

    def learn(self, batch: Batch) -> dict[str, Any]:
        """Make one update, using the columns `discount`, `priority_weight` and `learning_mask` if they are there.

        With either of the last two, the metrics include each row's `td_error`.
        """
        is_fused, is_as_stored = self.fused, type(batch) is Batch and not self.connectors.learner.active_stages
        if is_fused and is_as_stored and is_plain_sample(rows := to_arrays(batch)):
            return self._counted(self._fused.update(rows, None, self._settings))
        sample = self._replayed(batch)
        if is_fused and "next_action_mask" not in sample.rows:
            weight = None if sample.weight is None else sample.weight.numpy()
            return self._counted(self._fused.update(to_arrays(sample.rows), weight, self._settings))
        noisy = [self.model, self.target_model] if self._is_noisy else []
        with self._training() as steps, noise(self._learn_rng, *noisy):
            loss, extra = self.loss(sample.rows)
            errors = extra.pop("td_error", None)
            grad_norm = steps.step(self.optimizer, loss, self._settings.learn.max_grad_norm)
            (metrics,) = steps.finish([{"loss": loss, **extra, "grad_norm": grad_norm}])
        return self._counted(metrics | sample.feedback(errors))

    def _counted(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Count an update, copy the weights to the target network if that is due, and pass the metrics on."""
        self._updates += 1
        if self._updates % self._settings.learn.target_update_every == 0:
            sync_target(self.target_model, self.model)
        return metrics

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the weighted mean of `_row_losses`, and the metrics."""
        with torch.no_grad():
            next_output = chooser = self.target_model(batch.next_obs)
            if self._settings.double:
                was_training = self.model.training
                chooser = self.model.eval()(batch.next_obs)
                self.model.train(was_training)
            best = masked(self._expected(chooser), optional_column(batch, "next_action_mask")).argmax(dim=1)
        rows = torch.arange(len(best), device=best.device)
        taken = self.model(batch.obs)[rows, batch.action.long()]
        losses, errors = self._row_losses(batch, taken, next_output[rows, best])
        weight, extra = row_weights(batch), {"q_value": self._expected(taken.detach()).mean()}
        if weight is not None:
            extra["td_error"] = errors.detach()
        return weighted_mean(losses, weight), extra

    def _row_losses(self, batch: Batch, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss and TD error.

        `taken` is the network's output for the row's action, and `following` the target's for the best next action.
        """
        target = td_target(batch, following, self._settings.gamma)
        return nn.functional.huber_loss(taken, target, reduction="none"), taken - target


_STOCK_LOSS = DQNPolicy.loss
