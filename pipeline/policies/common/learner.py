"""Runs a policy's updates: it prepares the rows, sets the network's mode, and reads the metrics back."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.validated import Config
from pipeline.data.batch import Batch, to_device
from pipeline.kernel.errors import ConfigError, TrainingError, UsageError, log
from pipeline.models.gradient_steps import GradientSteps, detached
from pipeline.models.optimizers import FlatAdam, Optimizer
from pipeline.models.scheduled_optimizers import ScheduledOptimizers
from pipeline.policies.common import rollouts
from pipeline.policies.common.hooks import Hooks
from pipeline.policies.common.replay_batch import ReplayBatch
from pipeline.system.seeding import derive_seed


class Learner:
    """The learning half of a policy. Updates draw torch's random numbers, as for dropout, from `torch_rng_state`."""

    def __init__(self, cfg: Config, device: torch.device) -> None:
        self.optimizers = ScheduledOptimizers(cfg.policy.learn)
        self.torch_rng_state = torch.Generator().manual_seed(derive_seed(cfg.seed, "dropout")).get_state()
        if device.type == "cuda":  # Updates there draw on the device's generator, which checkpoints hold.
            torch.cuda.manual_seed_all(derive_seed(cfg.seed, "dropout"))
        self._parameters: list[nn.Parameter] = []
        self._steps: GradientSteps | None = None
        self._built: list[Optimizer] = []
        self._has_warned_of_lr = False

    def build(self, policy: Hooks) -> None:
        """Call `build_learner` for the network's present parameters. Optimizers that a user has put in stay."""
        users = {name: each for name, each in _optimizers_of(policy).items() if self._is_users(each)}
        self._parameters = list(policy.model.parameters())
        self.optimizers.clear()
        policy.build_learner()
        vars(policy).update(users)
        self._built = [each for name, each in _optimizers_of(policy).items() if name not in users]

    def follow_schedules(self, policy: Hooks) -> None:
        if self.optimizers.set_step(policy.env_step, policy.lr_scale) == 0 and policy.updates:
            if not self._has_warned_of_lr:
                log.warning(
                    "The learning rate has decayed to 0 at env step %d: further updates change nothing.",
                    policy.env_step,
                )
            self._has_warned_of_lr = True

    def step(self, optimizer: Optimizer, loss: Tensor, max_norm: float | None) -> Tensor:
        if self._steps is None:
            raise UsageError("gradient_step works only inside update(batch), which learn calls.")
        return self._steps.step(optimizer, loss, max_norm)

    def learn_from_sample(self, policy: Hooks, batch: Batch) -> dict[str, Any]:
        if policy.fast_path is not None and (fused := policy.fast_path.learn_from_sample(policy, batch)) is not None:
            return fused
        sample = ReplayBatch(policy, batch)
        with self._training(policy) as steps:
            found = _update(policy, sample.rows, sample.count)
            errors = found.pop("td_error", None)
            (metrics,) = steps.finish([found])
        policy.updates += 1
        policy.update_targets()
        return metrics | sample.feedback(errors)

    def learn_from_rollout(self, policy: Hooks, batch: Batch) -> list[dict[str, Any]]:
        """Make `epochs` passes over the rollout, in shuffled minibatches of even size."""
        rows = policy.training_rows(batch)
        metrics: list[dict[str, Any]] = []
        if policy.fast_path is not None and (update := policy.fast_path.updater(policy, rows)) is not None:
            for picked in rollouts.minibatch_indices(policy, len(rows), len(rows)):
                metrics.append(update(picked))
                policy.updates += 1
                if not policy.continues_epochs(metrics[-1]):
                    break
            return metrics
        with self._training(policy) as steps:
            for minibatch, count in rollouts.minibatches(policy, batch, rows):
                metrics.append(_update(policy, minibatch, count))
                policy.updates += 1
                policy.update_targets()
                if not policy.continues_epochs(metrics[-1]):
                    break
            return steps.finish(metrics)

    @contextmanager
    def _training(self, policy: Hooks) -> Iterator[GradientSteps]:
        """Enter train mode, on torch's random stream for updates. Call `finish` on the steps inside the block."""
        model, parameters = policy.model, list(policy.model.parameters())
        if len(parameters) != len(self._parameters) or any(map(operator.is_not, parameters, self._parameters)):
            self.build(policy)  # The user swapped layers, which the optimizers and targets would otherwise never see.
        outer_state, updates = torch.get_rng_state(), policy.updates
        torch.set_rng_state(self.torch_rng_state)
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        self._steps = steps = GradientSteps(policy.learners)
        model.train()
        try:
            with torch.enable_grad(), steps.watching(_all_optimizers(policy) if policy.learners else ()):
                yield steps
            if policy.learners is not None:
                policy.learners.average([buffer for buffer, _ in buffers if buffer.is_floating_point()])
        except TrainingError:  # Undo what the failed update's forward pass did to the batch statistics.
            for buffer, before in buffers:
                buffer.copy_(before)
            policy.updates = updates
            raise
        finally:
            model.eval()
            self._steps, self.torch_rng_state = None, torch.get_rng_state()
            torch.set_rng_state(outer_state)

    def _is_users(self, optimizer: Optimizer) -> bool:
        return not isinstance(optimizer, FlatAdam) and not any(optimizer is each for each in self._built)


def _update(policy: Hooks, rows: Batch, count: int) -> dict[str, Any]:
    if count == 1 and policy.settings.model.get("norm") == "batch":
        raise ConfigError(
            "policy.model.norm: batch normalisation needs 2 rows or more, but an update has 1. "
            "Raise policy.learn.batch_size, or use norm=layer."
        )
    arguments = {
        name: to_device(each, policy.device) if isinstance(each, np.ndarray) else each
        for name, each in policy.update_arguments(count).items()
    }
    metrics = policy.update(rows, **arguments)
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f"{type(policy).__name__}.update must return a dict of metrics, such as {{'loss': loss}}.")
    return detached(metrics or {})


def _all_optimizers(policy: Hooks) -> list[Optimizer]:
    """List the optimizers among the policy's attributes, also those in a list or a dict."""
    groups = [
        each.values() if type(each) is dict else each if type(each) in (list, tuple) else [each]
        for each in vars(policy).values()
    ]
    return [each for group in groups for each in group if isinstance(each, Optimizer)]


def _optimizers_of(policy: Hooks) -> dict[str, Optimizer]:
    return {name: each for name, each in vars(policy).items() if isinstance(each, Optimizer)}
