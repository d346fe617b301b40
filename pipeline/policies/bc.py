"""Behaviour cloning, which maximises the likelihood of a dataset's actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from pipeline.config.schema.offline import BCModel, BCSettings
from pipeline.data.batch import Batch
from pipeline.data.trees import Columns, Tree
from pipeline.kernel.errors import UsageError
from pipeline.models.encoders import NetworkInput
from pipeline.models.networks import Actor
from pipeline.models.optimizers import Optimizer
from pipeline.policies.base import DUMMY_ROWS, ActorFunction, Policy, RNNState
from pipeline.policies.common.action_distribution import ActionDistribution
from pipeline.policies.common.checks import expect_tuple
from pipeline.policies.common.replay_batch import optional_column, weighted_mean
from pipeline.policies.protocol import Observations


class BCPolicy(Policy):
    algorithm = "bc"
    network_signature = "forward(obs) -> the tuple that PPO's network gives, without the value"
    optimizer: Optimizer

    def _configure(self, settings: BCSettings) -> None:
        self._settings = settings.learn
        self._distribution = ActionDistribution(self.connectors.action_space)

    def _stock_network(self, inputs: int, settings: BCModel) -> nn.Module:
        return Actor(inputs, self._distribution.logits, self._distribution.dimensions, settings)

    def _check_network(self, obs: NetworkInput) -> None:
        expect_tuple(outputs := self.model(obs), *self._distribution.output_names)
        self._distribution.check(outputs, DUMMY_ROWS)

    def _build_learner(self) -> None:
        self.optimizer = self._keep_or_make("optimizer", list(self.model.parameters()))

    def _actor_outputs(self, obs: NetworkInput) -> Sequence[Tensor]:
        return self._distribution.shaped(self.model(obs))

    def _explore(
        self, actor: ActorFunction, obs: Tree, greedy: bool = False, mask: np.ndarray | None = None, **kwargs: Any
    ) -> Columns:
        outputs = self._distribution.shaped(actor(obs), mask)
        action = self._distribution.best(outputs) if greedy else self._distribution.sample(outputs, self._act_rng)
        return {"action": self._env_action(action)}

    def _exploit(self, actor: ActorFunction, obs: Tree, mask: np.ndarray | None = None) -> Columns:
        return self._explore(actor, obs, greedy=True, mask=mask)

    def value(self, obs: Observations, state: RNNState | None = None, mask: np.ndarray | None = None) -> Tensor:
        raise UsageError("bc has no critic, so it gives no values. For one, use policy.type=iql or cql.")

    def learn(self, batch: Batch) -> dict[str, float]:
        sample = self._replayed(batch)
        with self._training() as steps:
            outputs = self._distribution.shaped(
                self.model(sample.rows.obs), optional_column(sample.rows, "action_mask")
            )
            logp, entropy = self._distribution.log_prob_and_entropy(outputs, sample.rows.action)
            loss = -weighted_mean(logp, sample.weight)
            grad_norm = steps.step(self.optimizer, loss, self._settings.max_grad_norm)
            (metrics,) = steps.finish([{"loss": loss, "entropy": entropy.mean(), "grad_norm": grad_norm}])
        self._updates += 1
        return metrics
