"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema.on_policy import A2CSettings, IMPALASettings, PPOModel, PPOSettings
from pipeline.connectors import ConnectorPipeline, StartStates, TimeAxis
from pipeline.data.batch import Batch, to_arrays, to_dict
from pipeline.data.schedules import make_schedule
from pipeline.data.segments import segment_ends
from pipeline.data.trees import Columns, Tree, leaves
from pipeline.kernel.errors import UsageError
from pipeline.models.encoders import NetworkInput
from pipeline.models.gradient_steps import GradientSteps, detached
from pipeline.models.networks import ActorCritic
from pipeline.models.optimizers import Optimizer
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy, RNNState
from pipeline.policies.common.action_distribution import ActionDistribution
from pipeline.policies.common.checks import expect_shape, expect_tuple
from pipeline.policies.common.replay_batch import optional_column
from pipeline.policies.common.sequences import real_steps
from pipeline.policies.protocol import Observations

if TYPE_CHECKING:
    from pipeline.fused.guard import Guard


class PPOPolicy(Policy):
    """PPO learns from rollouts that have `adv` and `value_target`, which `gae_estimator` adds.

    It records the distribution that it acted from (`logit`, or `mean` and `log_std`) and not a
    log-probability, so the ratio stays right when a middleware replaces an action.
    """

    algorithm = "ppo"
    network_signature = (
        "forward(obs) -> (logits [rows, actions], value [rows]) for Discrete actions, or "
        "(mean [rows, dims], log_std [rows, dims] or [dims], value [rows]) for a Box, or "
        "(logits, mean, log_std, value) for a mix"
    )
    optimizer: Optimizer

    def _configure(self, settings: PPOSettings | A2CSettings | IMPALASettings) -> None:
        self._settings = settings.learn
        self._clip_ratio = make_schedule(settings.learn.get("clip_ratio", 0))
        self._distribution = ActionDistribution(self.connectors.action_space)
        self._into_sequences = ConnectorPipeline([TimeAxis(settings.model.get("max_seq_len")), StartStates()])

    def _stock_network(self, inputs: int, settings: PPOModel) -> nn.Module:
        return ActorCritic(inputs, self._distribution.logits, self._distribution.dimensions, settings)

    def _check_network(self, obs: NetworkInput) -> None:
        outputs = self.model(obs)
        expect_tuple(outputs, *self._distribution.output_names, "value")
        self._distribution.check(outputs[:-1], DUMMY_ROWS)
        expect_shape("value", outputs[-1], (DUMMY_ROWS,), (DUMMY_ROWS, 1))

    def _build_learner(self) -> None:
        self.optimizer = self._keep_or_make("optimizer", list(self.model.parameters()), eps=1e-5)

    def _build_fused(self) -> "Guard | None":
        if self._distribution.is_packed:
            return None
        from pipeline.fused.ppo import FusedPPO

        return FusedPPO(self, self._stock_loss)

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        model = self.model
        # The stock network can leave its critic out; gae_estimator runs that once a rollout.
        is_stock = type(model) is ActorCritic and not (model._forward_hooks or model._forward_pre_hooks)
        return self._distribution.shaped(model.action_distribution(obs) if is_stock else model(obs)[:-1])

    def _explore(
        self, actor: ActorFunction, obs: Tree, greedy: bool = False, mask: np.ndarray | None = None, **kwargs: Any
    ) -> Columns:
        outputs = actor(obs) if mask is None else self._distribution.shaped(actor(obs), mask)
        action = self._distribution.best(outputs) if greedy else self._distribution.sample(outputs, self._act_rng)
        if not self._distribution.dimensions:
            return {"action": self._env_action(action), "logit": outputs[0]}
        recorded = dict(zip(self._distribution.output_names, outputs, strict=True))
        return {"action": self._env_action(action), "unclipped_action": action, **recorded}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return {"action": self._env_action(self._distribution.best(self._distribution.shaped(actor(obs), mask)))}

    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        inputs = self._seen(obs, state)
        if self._fused is not None and self._fused.can_act(self):
            return self._in_reward_units(torch.from_numpy(self._fused.value(to_arrays(inputs))))
        with torch.no_grad():
            value: Tensor = self.model(inputs)[-1]
        return self._in_reward_units(value.reshape(-1).cpu())

    def learn(self, batch: Batch) -> list[dict[str, float]]:
        """Make `epochs` passes over the rollout, in shuffled minibatches of even size."""
        rows = self._training_rows(batch)
        clip_ratio = self._clip_ratio(self._env_step)
        if self.fused and "action_mask" not in rows:
            update = self._fused.updater(to_arrays(rows), self.cfg.policy.get("max_rho", clip_ratio), self._settings)
            metrics = self._run_epochs(len(rows), len(rows), update)
        else:
            items = self._as_runs(batch, rows) if self.has_memory else rows
            with self._training() as descent:
                update = partial(self._autograd_update, descent, items, clip_ratio)
                metrics = descent.finish(self._run_epochs(len(items), len(rows), update))
        self._updates += len(metrics)
        return metrics

    def loss(self, rows: Batch, clip_ratio: float) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the loss and metrics of a minibatch with `obs`, `action`, `logp`, `adv` and `value_target`."""
        logp, mean_entropy, value, adv = self._evaluated(rows)
        log_ratio = logp - rows.logp
        ratio = log_ratio.exp()
        policy_loss = -torch.minimum(ratio * adv, ratio.clamp(1 - clip_ratio, 1 + clip_ratio) * adv).mean()
        loss, metrics = self._with_value_and_entropy(policy_loss, value, mean_entropy, rows)
        change = ratio.detach() - 1
        return loss, metrics | {
            "approx_kl": (change - log_ratio.detach()).mean(),
            "clip_fraction": change.abs().gt_(clip_ratio).mean(),
        }

    _stock_loss: Callable[..., object] = staticmethod(loss)

    def _with_value_and_entropy(
        self, policy_loss: Tensor, value: Tensor, entropy: Tensor, rows: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        value_loss = nn.functional.mse_loss(value, rows.value_target.to(value.dtype))
        loss = policy_loss.add(value_loss, alpha=self._settings.value_weight)
        if weight := self._settings.entropy_weight:  # Its backward pass is a tenth of a small network's update.
            loss = loss.sub(entropy, alpha=weight)
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _evaluated(self, rows: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run the network, and return the actions' log-probabilities, mean entropy, values and advantages."""
        *outputs, value = self.model(rows.obs)
        logp, entropy = self._log_prob_and_entropy(outputs, rows)
        adv = rows.adv
        if self._settings.normalize_advantage and len(adv) > 1:
            adv = (adv - adv.mean()) / (adv.std() + 1e-8)
        return logp, entropy.mean(), value.reshape(-1), adv

    def _training_rows(self, batch: Batch) -> Batch:
        """Apply the learner stages, and add `logp`: each action's log-probability when it was collected."""
        if "adv" not in batch or "value_target" not in batch:
            raise UsageError(
                "PPO learns from a batch with `adv` and `value_target`. Put gae_estimator before the trainer."
            )
        names = [*_LEARNED_FROM, *(["action_mask"] if "action_mask" in batch else [])]
        is_custom = not all(stage.kind for stage in self.connectors.learner.active_stages)
        rows = self._learner_input(batch if is_custom else Batch({name: batch[name] for name in names}))
        if is_custom:
            _check_edits(batch, rows, self.connectors.reward_scale)
            rows = Batch({name: rows[name] for name in (*_LEARNED_FROM, "action_mask") if name in rows})
        if "unclipped_action" in batch:
            # The density belongs to the sample before clipping, unless a middleware chose another action.
            sent = self.connectors.model_to_env.column("action", batch.unclipped_action)
            as_sampled = _agreement(sent, batch.action, by_dimension=not self._distribution.is_packed)
            rows.action = torch.where(self._on_device(as_sampled), self._on_device(batch.unclipped_action), rows.action)
        rows.logp = self._log_prob_and_entropy(self._behaviour(batch), rows)[0]
        return rows

    def _log_prob_and_entropy(self, outputs: Sequence[Tensor], rows: Batch) -> tuple[Tensor, Tensor]:
        outputs = self._distribution.shaped(outputs, optional_column(rows, "action_mask"))
        return self._distribution.log_prob_and_entropy(outputs, rows.action)

    def _present_outputs(self, batch: Batch) -> list[Tensor]:
        obs = self._seen(batch.obs, optional_column(batch, "state")) if self.has_memory else to_arrays(batch.obs)
        return [torch.from_numpy(output).to(self.device) for output in self._actor()(obs)]

    def _behaviour(self, batch: Batch) -> list[Tensor]:
        """Return the network outputs that each action was drawn from.

        Rows that have recorded none, such as those of random warm-up, get the present policy's.
        """
        names = self._distribution.output_names
        recorded = [self._on_device(batch[name]) for name in names if name in batch]
        # Zero logits are the random policy's own, but a zero Gaussian sample marks a row that has none.
        missing = (batch.unclipped_action == 0).all(1, keepdim=True) if "unclipped_action" in batch else None
        if recorded and (missing is None or not missing.any()):
            return recorded
        present = self._present_outputs(batch)
        if not recorded or missing is None:
            return present
        return [torch.where(missing.to(self.device), now, then) for now, then in zip(present, recorded, strict=True)]

    def _as_runs(self, batch: Batch, rows: Batch) -> Batch:
        """Cut the rows into padded sequences, each with the RNN state that was recorded at its start."""
        state = batch.state if "state" in batch else self.initial_state(len(batch))
        ends = segment_ends(batch, None)
        sequences: Batch = self._into_sequences(
            Batch(to_dict(rows) | dict(state=state, terminated=ends, truncated=ends)).to(self.device)
        )
        return sequences

    def _run_epochs(
        self, count: int, rows: int, update: Callable[[np.ndarray], dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Call `update` with the indices of each minibatch. The `count` items are rows or sequences."""
        minibatches = min(count, math.ceil(rows / self._settings.batch_size))
        edges = [count * index // minibatches for index in range(minibatches + 1)]
        metrics = []
        for _ in range(self._settings.epochs):
            order = self._learn_rng.permutation(count)
            metrics += [update(order[edges[index] : edges[index + 1]]) for index in range(minibatches)]
        return metrics

    def _autograd_update(
        self, descent: GradientSteps, items: Batch, clip_ratio: float, picked: np.ndarray
    ) -> dict[str, Tensor]:
        index = self._on_device(picked[self._own_rows(len(picked))])
        rows = items.map(lambda column: column.index_select(0, index))
        loss, metrics = self.loss(real_steps(rows) if self.has_memory else rows, clip_ratio)
        grad_norm = descent.step(self.optimizer, loss, self._settings.max_grad_norm)
        return detached({"loss": loss, **metrics, "grad_norm": grad_norm})


_LEARNED_FROM = ("obs", "action", "adv", "value_target")


def _agreement(one: Tensor | Batch, other: Tensor | Batch, *, by_dimension: bool) -> Tensor:
    """Find where two columns of actions are equal, as [rows, dimensions] if `by_dimension`, and else [rows, 1]."""
    others = dict(leaves(to_arrays(other)))
    same = np.hstack([(leaf == others[path]).reshape(len(leaf), -1) for path, leaf in leaves(to_arrays(one))])
    return torch.from_numpy(same if by_dimension else same.all(axis=1, keepdims=True))


def _check_edits(before: Batch, after: Batch, reward_scale: float) -> None:
    """Refuse learner stages that drop rows, or that edit rewards after the advantages have been computed."""

    def is_unchanged(name: str) -> bool:
        return torch.allclose(after[name].cpu().float(), before[name].cpu().float() * reward_scale)

    if len(after) != len(before):
        raise UsageError("PPO's learner stages must keep every row. Drop rows in a middleware before the trainer.")
    if "reward" in before and "reward" in after and not is_unchanged("reward") and is_unchanged("adv"):
        raise UsageError(
            "A learner stage changed `reward`, which PPO no longer reads once it has advantages. "
            "Edit ctx.trajectories.reward in a middleware before gae_estimator instead."
        )
