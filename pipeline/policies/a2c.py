"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.policies.ppo import PPOPolicy


class A2CPolicy(PPOPolicy):
    """A2C has PPO's networks and minibatches, and the plain policy gradient as its loss."""

    algorithm = "a2c"

    def loss(self, rows: Batch, clip_ratio: float) -> tuple[Tensor, dict[str, Tensor]]:
        logp, entropy, value, adv = self._evaluated(rows)
        policy_loss = -(logp * self._weighed(adv, logp.detach() - rows.logp)).mean()
        return self._with_value_and_entropy(policy_loss, value, entropy, rows)

    _stock_loss = staticmethod(loss)

    def _weighed(self, adv: Tensor, log_ratio: Tensor) -> Tensor:
        """Leave the advantages unweighted, because A2C assumes that the present policy has collected the rows."""
        return adv
