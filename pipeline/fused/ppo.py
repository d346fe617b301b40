"""PPO for Discrete actions. Mirrors `PPOPolicy.loss`."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.fused.adam import FusedAdam
from pipeline.fused.guard import Guard, per_row
from pipeline.fused.layers import FusedMLP
from pipeline.jit import kernel
from pipeline.models.networks import ActorCritic
from pipeline.models.optim import FlatAdam, check_finite
from pipeline.trees import Columns

_loss_columns = itemgetter("action", "logp", "adv", "value_target")
_LOSS_DTYPES = tuple(map(np.dtype, (np.int64, np.float32, np.float32, np.float32)))


@kernel("UniTuple(f8, 4)(f4[:, ::1], f4[:, ::1], i8[::1], i8[:], f4[:], f4[:], f8, f8, b1)")
def _policy_gradient(
    logits: np.ndarray,
    gradient: np.ndarray,
    picked: np.ndarray,
    action: np.ndarray,
    old_logp: np.ndarray,
    advantage: np.ndarray,
    clip_ratio: float,
    entropy_weight: float,
    normalize: bool,
) -> tuple[float, float, float, float]:
    rows, actions = logits.shape
    center, spread = 0.0, 1.0
    if normalize and rows > 1:
        for i in range(rows):
            center += advantage[picked[i]]
        center /= rows
        squares = 0.0
        for i in range(rows):
            squares += (advantage[picked[i]] - center) * (advantage[picked[i]] - center)
        spread = math.sqrt(squares / (rows - 1)) + 1e-8

    loss = total_entropy = kl = clipped = 0.0
    for i in range(rows):
        row, chosen = picked[i], action[picked[i]]
        top = logits[i, 0]
        for j in range(actions):
            top = logits[i, j] if logits[i, j] > top else top
        total = weighted = 0.0
        for j in range(actions):
            gradient[i, j] = math.exp(logits[i, j] - top)
            total += gradient[i, j]
            weighted += gradient[i, j] * (logits[i, j] - top)
        log_total = math.log(total)
        entropy = log_total - weighted / total

        log_ratio = logits[i, chosen] - top - log_total - old_logp[row]
        ratio = math.exp(log_ratio)
        adv = (advantage[row] - center) / spread
        bounded = 1 + clip_ratio if ratio > 1 + clip_ratio else (1 - clip_ratio if ratio < 1 - clip_ratio else ratio)
        is_capped = bounded * adv < ratio * adv
        slope = 0.0 if is_capped else -ratio * adv / rows
        for j in range(actions):
            log_prob = logits[i, j] - top - log_total
            gradient[i, j] = gradient[i, j] / total * (entropy_weight / rows * (log_prob + entropy) - slope)
        gradient[i, chosen] += slope

        loss -= (bounded if is_capped else ratio) * adv
        total_entropy += entropy
        kl += ratio - 1 - log_ratio
        clipped += 1.0 if bounded != ratio else 0.0
    return loss / rows, total_entropy / rows, kl / rows, clipped / rows


@kernel("f8(f4[:, ::1], f4[:, ::1], i8[::1], f4[:], f8)")
def _value_gradient(
    value: np.ndarray, gradient: np.ndarray, picked: np.ndarray, target: np.ndarray, weight: float
) -> float:
    rows = len(picked)
    loss = 0.0
    for i in range(rows):
        error = value[i, 0] - target[picked[i]]
        gradient[i, 0] = 2 * weight / rows * error
        loss += error * error
    return loss / rows


class FusedPPO(Guard):
    def __init__(self, model: ActorCritic, optimizer: FlatAdam, loss: Callable[..., Any]) -> None:
        super().__init__(model, optimizer, loss)
        self._adam = FusedAdam(optimizer)
        self._actor = FusedMLP(model.actor, optimizer.weights, optimizer.gradient)
        self._critic = FusedMLP(model.critic, optimizer.weights, optimizer.gradient)

    def actor_outputs(self, obs: np.ndarray) -> tuple[np.ndarray]:
        return (self._actor.predict(obs),)

    def value(self, obs: np.ndarray) -> np.ndarray:
        return self._critic.predict(obs)[:, 0]

    def update(self, rows: Columns, clip_ratio: float, settings: Any, picked: np.ndarray) -> dict[str, float]:
        """One step on the `picked` rows. Computing `logp` has already checked the actions' range."""
        action, logp, adv, target = per_row(len(rows["obs"]), _loss_columns(rows), _LOSS_DTYPES)
        obs = rows["obs"].take(picked, 0)

        logits, gradient = self._actor.forward(obs)
        policy_loss, entropy, approx_kl, clip_fraction = _policy_gradient(
            logits,
            gradient,
            picked,
            action,
            logp,
            adv,
            clip_ratio,
            settings.entropy_weight,
            settings.normalize_advantage,
        )
        self._actor.backward()
        value, gradient = self._critic.forward(obs)
        value_loss = _value_gradient(value, gradient, picked, target, settings.value_weight)
        self._critic.backward()
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        return {
            "loss": check_finite("loss", loss),
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
            "grad_norm": self._adam.clip_and_step(settings.max_grad_norm),
        }
