"""The fused update of PPO, A2C and IMPALA for Discrete or Box actions, which computes the same as their `loss`."""

import math
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.config.schema.learning import LearnSettings
from pipeline.data.trees import Columns
from pipeline.fused.adam import FusedAdam
from pipeline.fused.guard import Guard, per_row
from pipeline.fused.layers import FusedMLP, f32
from pipeline.fused.parallel_passes import run_all
from pipeline.models.distributions import LOG_SQRT_2PI
from pipeline.models.optimizers import check_finite
from pipeline.system.jit import helper, kernel

# How a row's advantage is weighed: by the clipped ratio, not at all, or by the ratio up to a limit.
_OBJECTIVES = {"ppo": (CLIPPED := 0), "a2c": (PLAIN := 1), "impala": 2}
_SHARED = "f4[:, ::1], f4[:, ::1], i8[::1], f4[:], f4[:], i8, f8, f8, b1"
_loss_columns = itemgetter("logp", "adv", "value_target")


@helper
def _center_and_spread(advantage: np.ndarray, picked: np.ndarray, normalize: bool) -> tuple[float, float]:
    if not normalize or len(picked) < 2:
        return 0.0, 1.0
    center = squares = 0.0
    for i in range(len(picked)):
        center += advantage[picked[i]]
    center /= len(picked)
    for i in range(len(picked)):
        squares += (advantage[picked[i]] - center) * (advantage[picked[i]] - center)
    return center, math.sqrt(squares / (len(picked) - 1)) + 1e-8


@helper
def _objective(logp: float, old_logp: float, adv: float, kind: int, limit: float) -> tuple[float, float, float, float]:
    """A row's loss, its slope by `logp`, its share of the KL divergence, and whether its ratio was clipped."""
    ratio = math.exp(logp - old_logp)
    if kind != CLIPPED:
        weighed = adv if kind == PLAIN else adv * (limit if ratio > limit else ratio)
        return -logp * weighed, -weighed, 0.0, 0.0
    bounded = 1 + limit if ratio > 1 + limit else (1 - limit if ratio < 1 - limit else ratio)
    is_capped = bounded * adv < ratio * adv
    loss = -(bounded if is_capped else ratio) * adv
    return loss, 0.0 if is_capped else loss, ratio - 1 - (logp - old_logp), 1.0 if bounded != ratio else 0.0


def _categorical_gradient(
    action: np.ndarray, logits: np.ndarray, gradient: np.ndarray, picked: np.ndarray, old_logp: np.ndarray,
    advantage: np.ndarray, kind: int, limit: float, entropy_weight: float, normalize: bool,
) -> tuple[float, float, float, float]:  # fmt: skip
    rows, actions = logits.shape
    center, spread = _center_and_spread(advantage, picked, normalize)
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
        logp, adv = logits[i, chosen] - top - log_total, (advantage[row] - center) / spread
        own_loss, slope, own_kl, is_clipped = _objective(logp, old_logp[row], adv, kind, limit)
        for j in range(actions):
            log_prob = logits[i, j] - top - log_total
            gradient[i, j] *= (entropy_weight * (log_prob + entropy) - slope) / (total * rows)
        gradient[i, chosen] += slope / rows
        loss, total_entropy, kl, clipped = loss + own_loss, total_entropy + entropy, kl + own_kl, clipped + is_clipped
    return loss / rows, total_entropy / rows, kl / rows, clipped / rows


def _gaussian_gradient(
    log_std: np.ndarray, std_gradient: np.ndarray, action: np.ndarray, mean: np.ndarray, gradient: np.ndarray,
    picked: np.ndarray, old_logp: np.ndarray, advantage: np.ndarray, kind: int, limit: float, entropy_weight: float,
    normalize: bool,
) -> tuple[float, float, float, float]:  # fmt: skip
    rows, dimensions = mean.shape
    center, spread = _center_and_spread(advantage, picked, normalize)
    loss = kl = clipped = log_scale = 0.0
    for j in range(dimensions):
        log_scale += log_std[j] + LOG_SQRT_2PI
        std_gradient[j] = -entropy_weight
        precision = math.exp(-2 * log_std[j])
        for i in range(rows):
            gradient[i, j] = (action[picked[i], j] - mean[i, j]) * precision
    for i in range(rows):
        row, logp = picked[i], -log_scale
        for j in range(dimensions):
            logp -= 0.5 * gradient[i, j] * (action[row, j] - mean[i, j])
        own_loss, slope, own_kl, is_clipped = _objective(
            logp, old_logp[row], (advantage[row] - center) / spread, kind, limit
        )
        for j in range(dimensions):
            std_gradient[j] += slope / rows * (gradient[i, j] * (action[row, j] - mean[i, j]) - 1)
            gradient[i, j] *= slope / rows
        loss, kl, clipped = loss + own_loss, kl + own_kl, clipped + is_clipped
    return loss / rows, log_scale + 0.5 * dimensions, kl / rows, clipped / rows


@cache
def _policy_kernel(is_discrete: bool) -> Callable[..., tuple[float, float, float, float]]:
    """Compiled on first use, because a run needs only one."""
    own, function = (
        ("i8[:]", _categorical_gradient) if is_discrete else ("f4[::1], f4[::1], f4[:, :]", _gaussian_gradient)
    )
    return kernel(f"UniTuple(f8, 4)({own}, {_SHARED})")(function)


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
    def __init__(self, policy: Any, algorithm: str) -> None:
        super().__init__(policy, ["optimizer"])
        model, optimizer = policy.model, policy.optimizer
        self._adam, self._kind, self._threads = FusedAdam(optimizer), _OBJECTIVES[algorithm], policy.threads
        self._actor = FusedMLP(model.actor, optimizer.weights, optimizer.gradient)
        self._critic = FusedMLP(model.critic, optimizer.weights, optimizer.gradient)
        self._size = len(optimizer.weights)
        self._policy_gradient, self._log_std = _policy_kernel(model.log_std is None), None
        if model.log_std is not None:
            place = slice(start := model.log_std.storage_offset(), start + len(model.log_std))
            self._log_std = optimizer.weights.numpy()[place]
            self._policy_gradient = partial(self._policy_gradient, self._log_std, optimizer.gradient.numpy()[place])

    def actor_outputs(self, obs: np.ndarray) -> tuple[np.ndarray, ...]:
        output = self._actor.predict(obs)
        return (output,) if self._log_std is None else (output, self._log_std[None].repeat(len(output), 0))

    def value(self, obs: np.ndarray) -> np.ndarray:
        return self._critic.predict(obs)[:, 0]

    def updater(self, rows: Columns, limit: float, settings: LearnSettings) -> Callable[[np.ndarray], dict[str, float]]:
        """Return a function that makes one step on the picked rows. `limit` is PPO's clip ratio, or IMPALA's rho."""
        count, actor, critic = len(rows["obs"]), self._actor, self._critic
        logp, adv, target = per_row(count, _loss_columns(rows), [f32] * 3)
        if self._log_std is None:
            (action,) = per_row(count, [rows["action"]], [np.int64])
            if count and not 0 <= action.min() <= action.max() < actor.out_gradient.shape[1]:
                raise IndexError("The batch has an action that is not in the action space.")
        else:
            action = np.asarray(rows["action"], f32).reshape(count, len(self._log_std))
        value_weight, entropy_weight, max_norm = (
            settings["value_weight"],
            settings["entropy_weight"],
            settings.max_grad_norm,
        )
        options = logp, adv, self._kind, limit, entropy_weight, settings["normalize_advantage"]

        def of_actor(obs: np.ndarray, picked: np.ndarray) -> tuple[float, ...]:
            found = self._policy_gradient(action, actor.forward(obs), actor.out_gradient, picked, *options)
            actor.backward()
            return found

        def of_critic(obs: np.ndarray, picked: np.ndarray) -> float:
            loss: float = _value_gradient(critic.forward(obs), critic.out_gradient, picked, target, value_weight)
            critic.backward()
            return loss

        def update(picked: np.ndarray) -> dict[str, float]:
            obs = rows["obs"].take(picked, 0)
            jobs = partial(of_actor, obs, picked), partial(of_critic, obs, picked)
            (policy_loss, entropy, kl, clipped), value_loss = run_all(
                jobs, len(obs) * self._size * 3 // 2, self._threads
            )
            return {
                "loss": check_finite("loss", policy_loss + value_weight * value_loss - entropy_weight * entropy),
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": entropy,
                **({"approx_kl": kl, "clip_fraction": clipped} if self._kind == CLIPPED else {}),
                "grad_norm": self._adam.clip_and_step(max_norm),
            }

        return update
