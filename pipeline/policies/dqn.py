"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, a dueling head and n-step returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.batch import Batch, to_arrays
from pipeline.errors import ConfigError, log
from pipeline.models.distributions import best_allowed
from pipeline.models.networks import QNetwork
from pipeline.models.optim import Optimizer, descend
from pipeline.models.target import make_target, sync_target
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy
from pipeline.policies.checks import expect_shape
from pipeline.policies.targets import as_single_steps, is_plain_sample, row_weights, td_target, weighted_mean
from pipeline.seeding import UniformStream
from pipeline.trees import Columns, Tree


class DQNPolicy(Policy):
    algorithm = "dqn"
    network_signature = "forward(obs) -> Q values [rows, actions]"
    optimizer: Optimizer

    def _configure(self, settings: Any) -> None:
        self._settings = settings
        self._exploration = UniformStream(self.cfg.seed, "exploration")
        self._should_warn = isinstance(settings.eps, Mapping)
        if settings.model.dueling and (self.network_was_passed or settings.model.network):
            raise ConfigError("policy.model.dueling: this shapes the stock network. Build the head into your own.")
        self._final_eps = settings.eps["end"] if isinstance(settings.eps, Mapping) else settings.eps

    def _stock_network(self, inputs: int, settings: Any) -> nn.Module:
        return QNetwork(inputs, self._action_size, settings.hidden_sizes, settings.activation, settings.dueling)

    def _check_network(self, obs: Any) -> None:
        expect_shape("the output", self.model(obs), (DUMMY_ROWS, self._action_size))

    def _build_learner(self) -> None:
        self.target_model = make_target(self.model)
        self.optimizer = self._keep_or_make("optimizer", list(self.model.parameters()))

    def _build_fused(self, fused: Any) -> Any:
        return fused.FusedDQN(self.model, self.target_model, self.optimizer, _STOCK_LOSS)

    def _stateful_parts(self) -> dict[str, Any]:
        return {**super()._stateful_parts(), "target_model": self.target_model, "exploration": self._exploration}

    def _actor_outputs(self, obs: Any) -> Sequence[Tensor]:
        return (self.model(obs).argmax(dim=1),)

    def _explore(
        self, actor: ActorFunction, obs: Tree, eps: float | None = None, greedy: bool = False, **kwargs: Any
    ) -> Columns:
        """Epsilon-greedy. `eps_greedy_handler` supplies `eps`; without it, the schedule's final value holds."""
        (action,) = actor(obs)
        if greedy:
            eps = 0.0
        elif eps is None:
            eps = self._final_eps
            if self._should_warn:
                self._should_warn = False
                log.warning("DQN explores at its final epsilon, %g, throughout. Add eps_greedy_handler(cfg).", eps)
        for row in range(len(action)):
            if (draw := self._exploration.next()) < eps:  # Given that, draw / eps is uniform again.
                action[row] = int(draw / min(eps, 1.0) * self._action_size)
        return {"action": self._env_action(action)}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        best = actor(obs)[0] if mask is None else best_allowed(self._q_values(obs).numpy(), mask)
        return {"action": self._env_action(best)}

    def value(self, obs: Any) -> Tensor:
        return self._in_reward_units(self._q_values(obs).amax(dim=1))

    @torch.no_grad()
    def _q_values(self, obs: Any) -> Tensor:
        values: Tensor = self.model(self._model_input(obs))
        return values.cpu()

    def learn(self, batch: Batch) -> dict[str, Any]:
        """One update. Heeds the columns `discount`, `priority_weight` and `learning_mask`; with either of
        the last two, the metrics include each row's `td_error`."""
        is_fused, is_as_stored = self.fused, type(batch) is Batch and not self.connectors.learner.busy
        if is_fused and is_as_stored and is_plain_sample(rows := to_arrays(batch)):
            return self._counted(self._fused.update(rows, None, self._settings))
        batch = self._learner_input(as_single_steps(batch))
        if is_fused:
            weight = row_weights(batch)
            metrics = self._fused.update(to_arrays(batch), None if weight is None else weight.numpy(), self._settings)
        else:
            with self._training():
                loss, extra = self.loss(self._own_part(batch))
                grad_norm = descend(self.optimizer, loss, self._settings.learn.max_grad_norm, self.learners)
            metrics = {
                "loss": loss.item(),
                **{
                    name: self._of_all_rows(each, len(batch)) if name == "td_error" else each.item()
                    for name, each in extra.items()
                },
                "grad_norm": grad_norm,
            }
        return self._counted(metrics)

    def _counted(self, metrics: dict[str, Any]) -> dict[str, Any]:
        self._updates += 1
        if self._updates % self._settings.learn.target_update_every == 0:
            sync_target(self.target_model, self.model)
        return metrics

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The Huber loss of the TD error, and metrics."""
        with torch.no_grad():
            next_q = chooser = self.target_model(batch.next_obs)
            if self._settings.double:
                was_training = self.model.training
                chooser = self.model.eval()(batch.next_obs)
                self.model.train(was_training)
            next_value = next_q.gather(1, chooser.argmax(dim=1, keepdim=True)).squeeze(1)
            target = td_target(batch, next_value, self._settings.gamma)
        q = self.model(batch.obs).gather(1, batch.action.long().unsqueeze(1)).squeeze(1)
        weight, extra = row_weights(batch), {"q_value": q.detach().mean()}
        if weight is not None:
            extra["td_error"] = q.detach() - target
        return weighted_mean(nn.functional.huber_loss(q, target, reduction="none"), weight), extra


_STOCK_LOSS = DQNPolicy.loss
