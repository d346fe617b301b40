"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for stale collectors with V-trace."""

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch, to_dict
from pipeline.policies.a2c import A2CPolicy


class IMPALAPolicy(A2CPolicy):
    """IMPALA learns from the rollouts to which `vtrace_estimator` has added advantages and value targets."""

    algorithm = "impala"

    @torch.no_grad()
    def importance_ratio(self, batch: Batch) -> np.ndarray:
        """Return each action's probability now, divided by that when it was collected."""
        unused = torch.zeros(len(batch))
        rows = self._training_rows(Batch(to_dict(batch) | {"adv": unused, "value_target": unused}))
        logp, _ = self._log_prob_and_entropy(self._present_outputs(batch), rows)
        return np.asarray((logp - rows.logp).exp().numpy(force=True))

    def _weighed(self, adv: Tensor, log_ratio: Tensor) -> Tensor:
        """Weight the advantages by the clipped importance ratio.

        They are normalised before this, because doing so afterwards would push the policy away from the collectors'.
        """
        return adv * log_ratio.exp().clamp(max=self.cfg.policy.max_rho)
