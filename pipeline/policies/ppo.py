"""Proximal policy optimisation (Schulman et al., 2017), for Discrete and Box actions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from pipeline.batch import Batch, to_arrays
from pipeline.errors import UsageError
from pipeline.models.distributions import Categorical, Gaussian, best_allowed
from pipeline.models.networks import ActorCritic
from pipeline.models.optim import Optimizer, descend
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy
from pipeline.policies.checks import expect_shape, expect_tuple
from pipeline.schedules import make_schedule
from pipeline.trees import Columns, Tree


class PPOPolicy(Policy):
    """Learns from batches that have `adv` and `value_target`, which `gae_estimator` adds.

    Records the distribution that it acted from (`logit`, or `mean` and `log_std`) and not a
    log-probability, so the ratio stays right when a middleware replaces an action.
    """

    algorithm = "ppo"
    network_signature = (
        "forward(obs) -> (logits [rows, actions], value [rows]) for Discrete actions, or "
        "(mean [rows, dims], log_std [rows, dims] or [dims], value [rows]) for a Box"
    )
    optimizer: Optimizer

    def _configure(self, settings: Any) -> None:
        self._settings = settings.learn
        self._clip_ratio = make_schedule(settings.learn.get("clip_ratio", 0))
        self._continuous = isinstance(self.connectors.action_space, spaces.Box)
        self._distribution = Gaussian() if self._continuous else Categorical()

    def _stock_network(self, inputs: int, settings: Any) -> nn.Module:
        log_std_init = settings.log_std_init if self._continuous else None
        return ActorCritic(inputs, self._action_size, settings.hidden_sizes, settings.activation, log_std_init)

    def _check_network(self, obs: Any) -> None:
        outputs, names = self.model(obs), self._distribution.output_names
        expect_tuple(outputs, *names, "value")
        expect_shape(names[0], outputs[0], (DUMMY_ROWS, self._action_size))
        if self._continuous:
            expect_shape("log_std", outputs[1], outputs[0].shape, (self._action_size,), (1, self._action_size))
        expect_shape("value", outputs[-1], (DUMMY_ROWS,), (DUMMY_ROWS, 1))

    def _build_learner(self) -> None:
        self.optimizer = self._keep_or_make("optimizer", list(self.model.parameters()), eps=1e-5)

    def _build_fused(self, fused: Any) -> Any:
        return None if self._continuous else fused.FusedPPO(self.model, self.optimizer, _STOCK_LOSS)

    def _actor_outputs(self, obs: Any) -> Sequence[Tensor]:
        model = self.model
        # The stock network can leave its critic out; gae_estimator runs that once a rollout.
        is_stock = type(model) is ActorCritic and not (model._forward_hooks or model._forward_pre_hooks)
        return _broadcast(model.action_distribution(obs) if is_stock else model(obs)[:-1])

    def _explore(self, actor: ActorFunction, obs: Tree, greedy: bool = False, **kwargs: Any) -> Columns:
        outputs = actor(obs)
        action = self._best(outputs[0], None) if greedy else self._distribution.sample(outputs, self._act_rng)
        if self._continuous:
            return {
                "action": self._env_action(action),
                "unclipped_action": action,
                "mean": outputs[0],
                "log_std": outputs[1],
            }
        return {"action": self._env_action(action), "logit": outputs[0]}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return {"action": self._env_action(self._best(actor(obs)[0], mask))}

    def _best(self, mean_or_logits: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        return mean_or_logits if self._continuous else best_allowed(mean_or_logits, mask)

    def value(self, obs: Any) -> Tensor:
        obs = self._model_input(obs)
        if self._fused is not None and self._fused.can_act(self):
            return self._in_reward_units(torch.from_numpy(self._fused.value(to_arrays(obs))))
        with torch.no_grad():
            value: Tensor = self.model(obs)[-1]
        return self._in_reward_units(value.reshape(-1).cpu())

    def learn(self, batch: Batch) -> list[dict[str, float]]:
        """`epochs` passes over the batch, in shuffled minibatches of even size."""
        rows = self._training_rows(batch)
        clip_ratio = self._clip_ratio(self._env_step)
        if self.fused:
            return self._run_epochs(len(rows), partial(self._fused.update, to_arrays(rows), clip_ratio, self._settings))
        with self._training():
            return self._run_epochs(len(rows), partial(self._autograd_update, rows, clip_ratio))

    def loss(self, rows: Batch, clip_ratio: float) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and metrics of a minibatch with `obs`, `action`, `logp`, `adv` and `value_target`."""
        logp, mean_entropy, value, adv = self._evaluated(rows)
        log_ratio = logp - rows.logp
        ratio = log_ratio.exp()
        policy_loss = -torch.minimum(ratio * adv, ratio.clamp(1 - clip_ratio, 1 + clip_ratio) * adv).mean()
        value_loss = (value - rows.value_target).square().mean()
        loss = policy_loss + self._settings.value_weight * value_loss - self._settings.entropy_weight * mean_entropy
        with torch.no_grad():
            return loss, {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": mean_entropy,
                "approx_kl": (ratio - 1 - log_ratio).mean(),
                "clip_fraction": ((ratio - 1).abs() > clip_ratio).float().mean(),
            }

    def _evaluated(self, rows: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The actions' log-probabilities now, the mean entropy, the values, and the advantages to use."""
        *outputs, value = self.model(rows.obs)
        logp, entropy = self._distribution.log_prob_and_entropy(_broadcast(outputs), rows.action)
        adv = rows.adv
        if self._settings.normalize_advantage and len(adv) > 1:
            adv = (adv - adv.mean()) / (adv.std() + 1e-8)
        return logp, entropy.mean(), value.reshape(-1), adv

    def _training_rows(self, batch: Batch) -> Batch:
        if "adv" not in batch or "value_target" not in batch:
            raise UsageError(
                "PPO learns from a batch with `adv` and `value_target`. Put gae_estimator before the trainer."
            )
        is_custom = not all(stage.kind for stage in self.connectors.learner.busy)
        rows = self._learner_input(batch if is_custom else Batch({name: batch[name] for name in _LEARNED_FROM}))
        if is_custom:
            _check_edits(batch, rows, self.connectors.reward_scale)
            rows = Batch({name: rows[name] for name in _LEARNED_FROM})
        if "unclipped_action" in batch:
            # The density belongs to the sample before clipping, unless a middleware chose another action.
            sent = self.connectors.model_to_env.column("action", batch.unclipped_action)
            as_sampled = (sent == batch.action).reshape(len(batch), -1)
            rows.action = torch.where(as_sampled.to(self.device), batch.unclipped_action.to(self.device), rows.action)
        rows.logp, _ = self._distribution.log_prob_and_entropy(self._behaviour(batch), rows.action)
        return rows

    def _behaviour(self, batch: Batch) -> list[Tensor]:
        """The outputs that each action was drawn from. For rows without any, from random warm-up or
        from elsewhere, the trust region is centred on the present policy."""
        names = self._distribution.output_names
        recorded = [batch[name].to(self.device) for name in names if name in batch]
        # Zero logits are the random policy's own, but a zero Gaussian sample marks a row that has none.
        missing = (batch.unclipped_action == 0).all(1, keepdim=True) if "unclipped_action" in batch else None
        if recorded and (missing is None or not missing.any()):
            return recorded
        present = [torch.from_numpy(output).to(self.device) for output in self._actor()(to_arrays(batch.obs))]
        if not recorded or missing is None:
            return present
        return [torch.where(missing.to(self.device), now, then) for now, then in zip(present, recorded, strict=True)]

    def _run_epochs(self, count: int, update: Callable[[np.ndarray], dict[str, float]]) -> list[dict[str, float]]:
        minibatches = math.ceil(count / self._settings.batch_size)
        edges = [count * index // minibatches for index in range(minibatches + 1)]
        metrics = []
        for _ in range(self._settings.epochs):
            order = self._learn_rng.permutation(count)
            metrics += [update(order[edges[index] : edges[index + 1]]) for index in range(minibatches)]
        self._updates += len(metrics)
        return metrics

    def _autograd_update(self, rows: Batch, clip_ratio: float, picked: np.ndarray) -> dict[str, float]:
        index = torch.from_numpy(picked[self._own_rows(len(picked))].copy()).to(self.device)
        loss, metrics = self.loss(rows.map(lambda column: column.index_select(0, index)), clip_ratio)
        grad_norm = descend(self.optimizer, loss, self._settings.max_grad_norm, self.learners)
        return {"loss": loss.item(), **{name: value.item() for name, value in metrics.items()}, "grad_norm": grad_norm}


_STOCK_LOSS = PPOPolicy.loss
_LEARNED_FROM = ("obs", "action", "adv", "value_target")


def _check_edits(before: Batch, after: Batch, reward_scale: float) -> None:
    def is_kept(name: str) -> bool:
        return torch.allclose(after[name].cpu().float(), before[name].cpu().float() * reward_scale)

    if len(after) != len(before):
        raise UsageError("PPO's learner stages must keep every row. Drop rows in a middleware before the trainer.")
    if "reward" in before and "reward" in after and not is_kept("reward") and is_kept("adv"):
        raise UsageError(
            "A learner stage changed `reward`, which PPO no longer reads once it has advantages. "
            "Edit ctx.trajectories.reward in a middleware before gae_estimator instead."
        )


def _broadcast(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [outputs[0], *(output.expand_as(outputs[0]) for output in outputs[1:])]
