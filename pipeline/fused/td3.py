"""The fused update of TD3 and DDPG, which computes the same as `TD3Policy.update`."""

from functools import partial
from typing import Any

import numpy as np

from pipeline.config.schema.learning import LearnSettings
from pipeline.data.trees import Columns
from pipeline.fused.adam import FusedAdam
from pipeline.fused.critics import FusedCritics, row_shares, soft_update
from pipeline.fused.guard import Guard
from pipeline.fused.layers import FusedMLP
from pipeline.models.optimizers import check_finite, gather_parameters


class FusedTD3(Guard):
    def __init__(self, policy: Any) -> None:
        optimizer, model, target = policy.actor_optimizer, policy.model, policy.target_model
        target_weights = gather_parameters(list(target.actor.parameters()))
        self._weights, self._target_weights = optimizer.weights.numpy(), target_weights.numpy()
        self._actor = FusedMLP(model.actor, optimizer.weights, optimizer.gradient)
        self._target_actor = FusedMLP(target.actor, target_weights)
        self._critics = FusedCritics(
            model.critic, target.critic, policy.critic_optimizer, policy.cfg.policy.gamma, policy.threads
        )
        self._adam = FusedAdam(optimizer)
        super().__init__(policy, ["actor_optimizer", "critic_optimizer"], ["target_model"])

    def actor_outputs(self, obs: np.ndarray) -> tuple[np.ndarray]:
        return (np.tanh(self._actor.predict(obs)),)

    def update(
        self,
        rows: Columns,
        weight: np.ndarray | None,
        settings: LearnSettings,
        noise: np.ndarray | None,
        moves_actor: bool,
    ) -> tuple[dict[str, float], np.ndarray]:
        """Return the metrics and the TD errors. `noise` is added to the target's actions."""
        share, passes = row_shares(rows, weight), [partial(self._target_actor.forward, rows["next_obs"])]
        passes += [partial(self._actor.forward, rows["obs"])] if moves_actor else []
        next_action, *own = map(np.tanh, self._critics.side_by_side(passes, len(share)))
        if noise is not None:
            next_action = (next_action + noise).clip(-1, 1)
        metrics, errors = self._critics.fit(rows, share, next_action, 0, 1.0, settings)
        for action in own:
            q, slope = self._critics.lowest(rows["obs"], action, members=1)
            metrics["actor_loss"] = check_finite("loss", -float((share * q).sum()))
            self._actor.out_gradient[:] = share[:, None] * slope * (action * action - 1)
            self._actor.backward()
            self._adam.clip_and_step(settings.max_grad_norm)
            self._critics.sync_targets(settings["tau"])
            soft_update(self._target_weights, self._weights, settings["tau"])
        return metrics, errors
