"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for stale collectors with V-trace."""

import numpy as np
import torch
from torch import Tensor

from pipeline.batch import Batch, to_arrays, to_dict
from pipeline.policies.ppo import PPOPolicy


class IMPALAPolicy(PPOPolicy):
    """Has PPO's networks and records what it does. Learns from the batches of `vtrace_estimator`."""

    algorithm = "impala"

    @torch.no_grad()
    def importance_ratio(self, batch: Batch) -> np.ndarray:
        """For each row, how much likelier its action is now than when it was taken."""
        unused = torch.zeros(len(batch))
        rows = self._training_rows(Batch(to_dict(batch) | {"adv": unused, "value_target": unused}))
        outputs = [torch.from_numpy(each).to(self.device) for each in self._actor()(to_arrays(batch.obs))]
        logp, _ = self._distribution.log_prob_and_entropy(outputs, rows.action)
        return np.asarray((logp - rows.logp).exp().numpy(force=True))

    def loss(self, rows: Batch, clip_ratio: float) -> tuple[Tensor, dict[str, Tensor]]:
        """The policy gradient, weighed by the clipped importance ratio."""
        logp, entropy, value, adv = self._evaluated(rows)
        # After normalising: a mean taken off weighed advantages would push the policy away from the collectors'.
        adv = adv * (logp.detach() - rows.logp).exp().clamp(max=self.cfg.policy.max_rho)
        policy_loss, value_loss = -(logp * adv).mean(), (value - rows.value_target).square().mean()
        loss = policy_loss + self._settings.value_weight * value_loss - self._settings.entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.detach(),
        }
