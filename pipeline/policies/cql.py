"""Conservative Q-learning (Kumar et al., 2020): SAC whose critic distrusts actions outside the data."""

import math

import numpy as np
import torch
from torch import Tensor

from pipeline.config import CriticModel, OfflineSettings, Size, Weight, require_memory
from pipeline.data.batch import Batch
from pipeline.models import concat_inputs, row_weights, squashed_gaussian, stacked, weighted_mean
from pipeline.policies.sac import SACPolicy, SoftLearn


def conservative_penalty(q: Tensor, drawn_q: Tensor, drawn_logp: Tensor, weight: Tensor | None) -> Tensor:
    """Estimate mean(log integral exp Q(s, a) da - Q(s, data's a)) by importance sampling, summed over the critics.

    `q` is [critics, rows]. `drawn_q` is [critics, draws * rows], for actions that were drawn with `drawn_logp`.
    """
    weighed = (drawn_q - drawn_logp).unflatten(1, (-1, q.shape[1]))
    return weighted_mean(weighed.logsumexp(dim=1) - math.log(weighed.shape[1]) - q, weight).sum()


class CQLPolicy(SACPolicy):
    """CQL learns from a dataset, and adds to SAC's critic loss a penalty on the Q values of other actions."""

    class Settings(OfflineSettings):
        class Model(CriticModel, OfflineSettings.Model):
            pass

        class Learn(SoftLearn, OfflineSettings.Learn):
            penalty_weight: Weight = 1.0
            """of the conservative penalty"""
            penalty_samples: Size = 4
            """actions drawn for it, each from the actor and from a uniform"""

    algorithm = "cql"

    def setup(self) -> None:
        super().setup()
        drawn, model = 2 * self.settings.learn.penalty_samples * self.settings.learn.batch_size, self.settings.model
        is_in_ram = self.device.type == "cpu" and not (model.network or self.network_was_passed)
        floats = self.action_size + is_in_ram * model.critics * sum(model.critic_sizes or model.hidden_sizes)
        keys = "policy.learn.penalty_samples, policy.learn.batch_size"
        require_memory(keys, f"valuing {drawn:,} drawn actions", 4 * drawn * floats)

    def update_arguments(self, rows: int) -> dict[str, np.ndarray]:
        rng, shape, draws = self.learn_rng, (rows, self.action_size), self.settings.learn.penalty_samples
        return {
            "next_noise": rng.standard_normal(shape, np.float32),
            "drawn_noise": rng.standard_normal((draws * rows, self.action_size), np.float32),
            "uniform": rng.uniform(-1, 1, (draws * rows, self.action_size)).astype(np.float32),
            "noise": rng.standard_normal(shape, np.float32),
        }

    def critic_loss(self, batch: Batch, q: Tensor, target: Tensor, drawn_noise: Tensor, uniform: Tensor) -> Tensor:  # type: ignore[override]
        settings, td_loss, obs = self.settings.learn, super().critic_loss(batch, q, target), self.encode(batch.obs)
        with torch.no_grad():
            outputs = self.actor_outputs(concat_inputs([obs] * settings.penalty_samples))
            own, own_logp = squashed_gaussian(*outputs, noise=drawn_noise)
        drawn_logp = torch.cat([own_logp, torch.full_like(own_logp, -self.action_size * math.log(2))])
        drawn_q = self.model.critic(concat_inputs([obs] * 2 * settings.penalty_samples), torch.cat([own, uniform]))
        return td_loss + float(settings.penalty_weight) * conservative_penalty(
            q, stacked(drawn_q), drawn_logp, row_weights(batch)
        )
