"""Conservative Q-learning (Kumar et al., 2020): SAC whose critic distrusts actions outside the data."""

import math

import numpy as np
import torch
from torch import Tensor

from pipeline.config.schema.offline import CQLLearn
from pipeline.data.batch import Batch, map_tensors
from pipeline.models.encoders import Features, NetworkInput, encoder_of
from pipeline.policies.common.critics import stacked
from pipeline.policies.common.replay_batch import row_weights, weighted_mean
from pipeline.policies.sac import SACPolicy


class CQLPolicy(SACPolicy):
    algorithm = "cql"
    _settings: CQLLearn

    def _critic_penalty(self, batch: Batch, q: Tensor) -> Tensor:
        """Estimate how far the log-sum-exp of Q over all actions lies above the Q values `q` of the data's actions.

        The estimate is by importance sampling, from the actor and from a uniform distribution.
        """
        draws, rows = self._settings.penalty_samples, q.shape[1]

        def repeated(times: int) -> NetworkInput:
            tiled: Tensor = map_tensors(lambda leaf: torch.cat([leaf] * times), inputs)
            return tiled if encoder is None else Features(tiled)

        encoder = encoder_of(self.model)
        inputs = batch.obs if encoder is None else encoder(batch.obs)
        with torch.no_grad():
            own, own_logp = self._choose(repeated(draws))
        uniform = self._on_device(self._learn_rng.uniform(-1, 1, own.shape).astype(np.float32))
        logp = torch.cat([own_logp, torch.full_like(own_logp, -self._action_size * math.log(2))])
        weighed = stacked(self.model.critic(repeated(2 * draws), torch.cat([own, uniform]))) - logp
        soft_maximum = weighed.unflatten(1, (2 * draws, rows)).logsumexp(dim=1) - math.log(2 * draws)
        return self._settings.penalty_weight * weighted_mean(soft_maximum - q, row_weights(batch)).sum()
