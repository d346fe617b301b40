"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for stale collectors with V-trace."""

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch, to_dict
from pipeline.policies.a2c import A2CPolicy


class IMPALAPolicy(A2CPolicy):
    """Learns from the batches of `vtrace_estimator`."""

    algorithm = "impala"

    @torch.no_grad()
    def importance_ratio(self, batch: Batch) -> np.ndarray:
        """For each row, how much likelier its action is now than when it was taken."""
        unused = torch.zeros(len(batch))
        rows = self._training_rows(Batch(to_dict(batch) | {"adv": unused, "value_target": unused}))
        logp, _ = self._log_prob_and_entropy(self._present_outputs(batch), rows)
        return np.asarray((logp - rows.logp).exp().numpy(force=True))

    def _weighed(self, adv: Tensor, log_ratio: Tensor) -> Tensor:
        """By the clipped importance ratio. Normalising after this would push the policy away from the collectors'."""
        return adv * log_ratio.exp().clamp(max=self.cfg.policy.max_rho)
