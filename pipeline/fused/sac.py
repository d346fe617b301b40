"""The fused update of SAC, which computes the same as `SACPolicy.update`."""

import math
from functools import partial
from typing import Any

import numpy as np

from pipeline.config.schema.learning import LearnSettings
from pipeline.data.trees import Columns
from pipeline.fused.adam import FusedAdam
from pipeline.fused.critics import FusedCritics, row_shares
from pipeline.fused.guard import Guard, NetworkSnapshot
from pipeline.fused.layers import FusedMLP
from pipeline.models.distributions import LOG_SQRT_2PI, LOG_STD_RANGE
from pipeline.models.optimizers import check_finite


class FusedSAC(Guard):
    def __init__(self, policy: Any) -> None:
        optimizer, layers = policy.actor_optimizer, policy.model.actor.layers
        self._actor = FusedMLP(layers, optimizer.weights, optimizer.gradient)
        self._next_actor = FusedMLP(layers, optimizer.weights)
        self._critics = FusedCritics(
            policy.model.critic, policy.target_critic, policy.critic_optimizer, policy.cfg.policy.gamma, policy.threads
        )
        self._adam, self._alpha_adam = FusedAdam(optimizer), FusedAdam(policy.alpha_optimizer)
        self._temperature = NetworkSnapshot(policy.temperature)
        self._log_alpha = policy.alpha_optimizer.weights.numpy()
        self._alpha_gradient = policy.alpha_optimizer.gradient.numpy()
        super().__init__(policy, ["actor_optimizer", "critic_optimizer", "alpha_optimizer"], ["target_critic"])

    def can_learn(self, policy: Any) -> bool:
        return (
            super().can_learn(policy)
            and self._temperature.matches(policy.temperature)
            and self._temperature.trains_plainly()
        )

    def actor_outputs(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _mean_and_log_std(self._actor.predict(obs))

    def update(
        self,
        rows: Columns,
        weight: np.ndarray | None,
        settings: LearnSettings,
        next_noise: np.ndarray,
        noise: np.ndarray,
    ) -> tuple[dict[str, float], np.ndarray]:
        """Return the metrics and the TD errors."""
        share, alpha = row_shares(rows, weight), math.exp(self._log_alpha[0])
        passes = partial(self._actor.forward, rows["obs"]), partial(self._next_actor.forward, rows["next_obs"])
        output, next_output = self._critics.side_by_side(passes, len(share))
        next_action, next_logp, _ = _squashed(next_output, next_noise)
        metrics, errors = self._critics.fit(rows, share, next_action, -alpha * next_logp, 0.5, settings)

        action, logp, spread = _squashed(output, noise)
        q, slope = self._critics.lowest(rows["obs"], action)
        actor_loss = check_finite("loss", float((share * (alpha * logp - q)).sum()))
        dimensions, gradient = action.shape[1], self._actor.out_gradient
        by_mean = gradient[:, :dimensions] = share[:, None] * (2 * alpha * action - slope * (1 - action * action))
        is_free = output[:, dimensions:] == _mean_and_log_std(output)[1]
        gradient[:, dimensions:] = is_free * (by_mean * spread - alpha * share[:, None])
        self._actor.backward()
        self._adam.clip_and_step(settings.max_grad_norm)

        entropy = -float((share * logp).sum()) / max(float(share.sum()), 1e-30)
        if settings["auto_alpha"] and settings["alpha"] > 0:
            target_entropy = -dimensions if settings["target_entropy"] is None else settings["target_entropy"]
            self._alpha_gradient[0] = entropy - target_entropy
            self._alpha_adam.clip_and_step(None)
        self._critics.sync_targets(settings["tau"])
        return metrics | {"actor_loss": actor_loss, "entropy": entropy, "alpha": alpha}, errors


def _mean_and_log_std(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dimensions, (low, high) = output.shape[1] // 2, LOG_STD_RANGE
    return output[:, :dimensions], np.minimum(np.maximum(output[:, dimensions:], low), high)


def _squashed(output: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what `squashed_gaussian` does, and how far the sample lies from the mean before tanh."""
    mean, log_std = _mean_and_log_std(output)
    spread = np.exp(log_std) * noise
    size = np.abs(raw := mean + spread)
    log_slope = 2 * (math.log(2) - size - np.log1p(np.exp(-2 * size)))
    return np.tanh(raw), (-0.5 * noise * noise - log_std - LOG_SQRT_2PI - log_slope).sum(axis=1), spread
