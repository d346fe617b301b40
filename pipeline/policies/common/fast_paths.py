"""Hands the work of a built-in algorithm on a plain MLP to `pipeline.fused`, where that computes the same.

That package is imported only when it is needed, because importing it loads numba.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch, to_arrays
from pipeline.models.encoders import NetworkInput, encoder_of
from pipeline.models.losses import WEIGHT_COLUMNS
from pipeline.models.optimizers import FlatAdam, Optimizer
from pipeline.policies.common.hooks import FastPath, Hooks
from pipeline.policies.common.replay_batch import ReplayBatch
from pipeline.policies.common.subclassing import (
    LEARNING_METHODS,
    built_in_class_of,
    changed_methods,
    has_built_in_update,
)

_NOT_PLAIN = ("network", "norm", "dropout", "noisy", "actor_keys")
_WEIGHTS_AND_MASKS = WEIGHT_COLUMNS | {"action_mask", "next_action_mask"}
_ACTING_METHODS = frozenset({"actor_outputs", "q_values", "state_value"})
_HARMLESS_METHODS = LEARNING_METHODS - {"build_learner"} | {"greedy", "value", "best_action"}


def fast_path_for(policy: Hooks) -> FastPath | None:
    kind, settings = _FAST_PATHS.get(_algorithm_of(policy)), policy.settings.model
    # Deleting the fused package must cost nothing but speed.
    is_possible = policy.cfg.fused and policy.device.type == "cpu" and importlib.util.find_spec("pipeline.fused")
    if kind is None or not is_possible or changed_methods(policy, _HARMLESS_METHODS):
        return None
    is_plain = (
        not (policy.network_was_passed or policy.distribution.is_packed or any(map(settings.get, _NOT_PLAIN)))
        and encoder_of(policy.model) is None
        and settings.activation in ("relu", "tanh")
        and settings.get("critics", 2) <= 2
        and all(type(each) is FlatAdam for each in vars(policy).values() if isinstance(each, Optimizer))
    )
    return kind(policy) if is_plain else None


def _algorithm_of(policy: Hooks) -> str:
    return str(getattr(built_in_class_of(type(policy)), "algorithm", ""))


class _Fused:
    """Acts through the kernels, which also guard against changes to the network and the optimizers."""

    _kernels: Any  # Each algorithm's have other methods.

    def can_learn(self, policy: Hooks) -> bool:
        return policy.learners is None and has_built_in_update(policy) and self._kernels.can_learn(policy)

    def actor(self, policy: Hooks) -> Callable[[np.ndarray], Sequence[np.ndarray]] | None:
        is_as_built = _ACTING_METHODS.isdisjoint(vars(policy)) and self._kernels.can_act(policy)
        return self._kernels.actor_outputs if is_as_built else None

    def value(self, policy: Hooks, inputs: NetworkInput) -> Tensor | None:
        return None

    def learn_from_sample(self, policy: Hooks, batch: Batch) -> dict[str, Any] | None:
        return None

    def updater(self, policy: Hooks, rows: Batch) -> Callable[[np.ndarray], dict[str, float]] | None:
        return None


class _PPO(_Fused):
    def __init__(self, policy: Hooks) -> None:
        from pipeline.fused.ppo import FusedPPO

        self._kernels = FusedPPO(policy, _algorithm_of(policy))

    def can_learn(self, policy: Hooks) -> bool:
        return not policy.settings.learn.get("value_clip") and super().can_learn(policy)

    def value(self, policy: Hooks, inputs: NetworkInput) -> Tensor | None:
        return None if self.actor(policy) is None else torch.from_numpy(self._kernels.value(to_arrays(inputs)))

    def updater(self, policy: Hooks, rows: Batch) -> Callable[[np.ndarray], dict[str, float]] | None:
        if "action_mask" in rows or not self.can_learn(policy):
            return None
        limit = policy.settings.get("max_rho") or policy.update_arguments(len(rows))["clip_ratio"]
        return self._kernels.updater(to_arrays(rows), limit, policy.settings.learn)  # type: ignore[no-any-return]


class _DQN(_Fused):
    def __init__(self, policy: Hooks) -> None:
        from pipeline.fused.dqn import FusedDQN

        self._kernels = FusedDQN(policy)

    def learn_from_sample(self, policy: Hooks, batch: Batch) -> dict[str, Any] | None:
        if not self.can_learn(policy):
            return None
        is_as_stored, weight = type(batch) is Batch and not policy.connectors.learner.active_stages, None
        if not (
            is_as_stored and _WEIGHTS_AND_MASKS.isdisjoint(rows := to_arrays(batch)) and not policy.masks.is_in_obs
        ):
            sample = ReplayBatch(policy, batch)
            if "next_action_mask" in sample.rows:
                return None
            rows, weight = to_arrays(sample.rows), None if sample.weight is None else sample.weight.numpy()
        metrics: dict[str, Any] = self._kernels.update(rows, weight, policy.settings)
        policy.updates += 1
        policy.update_targets()
        return metrics


class _ActorCritic(_Fused):
    """The kernels of SAC and TD3 take the arguments of `update`, and move the targets themselves."""

    def learn_from_sample(self, policy: Hooks, batch: Batch) -> dict[str, Any] | None:
        if not self.can_learn(policy):
            return None
        sample = ReplayBatch(policy, batch)
        weight, arguments = (
            None if sample.weight is None else sample.weight.numpy(),
            policy.update_arguments(sample.count),
        )
        with np.errstate(all="ignore"):  # The update checks its losses itself.
            metrics, errors = self._kernels.update(to_arrays(sample.rows), weight, policy.settings.learn, **arguments)
        policy.updates += 1
        return dict(metrics) if weight is None else {**metrics, "td_error": np.abs(errors).mean(axis=0)}


class _SAC(_ActorCritic):
    def __init__(self, policy: Hooks) -> None:
        from pipeline.fused.sac import FusedSAC

        self._kernels = FusedSAC(policy)


class _TD3(_ActorCritic):
    def __init__(self, policy: Hooks) -> None:
        from pipeline.fused.td3 import FusedTD3

        self._kernels = FusedTD3(policy)


_FAST_PATHS: dict[str, Callable[[Hooks], FastPath]] = {
    **dict.fromkeys(["ppo", "a2c", "impala"], _PPO),
    **dict.fromkeys(["td3", "ddpg"], _TD3),
    "dqn": _DQN,
    "sac": _SAC,
}
