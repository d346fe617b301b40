"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, dueling, noisy nets and n-step returns."""

import torch
from torch import Tensor, nn

from pipeline.config import Count, EpsGreedySettings, Positive, Scheduled, Size
from pipeline.data.batch import Batch
from pipeline.models import (
    NetworkInput,
    Optimizer,
    QNetwork,
    eval_mode,
    expect_shape,
    make_target,
    masked,
    noise,
    optional_column,
    row_weights,
    sync_target,
    td_target,
    weighted_mean,
)
from pipeline.policies.base import Policy


def huber_td_loss(q: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Huber loss of each TD error, Q(s, a) - (r + gamma * Q'(s', a')), and that error. All are [rows]."""
    return nn.functional.huber_loss(q, target, reduction="none"), q - target


class DQNPolicy(Policy):
    """DQN acts epsilon-greedily on its Q values, and learns them against a periodic copy of its network."""

    class Settings(EpsGreedySettings):
        random_collect_size: Count = 1_000
        double: bool = True
        """double Q-learning"""

        class Model(EpsGreedySettings.Model):
            dueling: bool = False
            """separate heads for the value and the advantages"""
            noisy: bool = False
            """noisy nets; with them, set `policy.eps=0`"""

        class Collect(EpsGreedySettings.Collect):
            n_sample: Size = 4

        class Learn(EpsGreedySettings.Learn):
            lr: Scheduled = 1e-3
            batch_size: Size = 64
            max_grad_norm: Positive | None = 10.0
            target_update_every: Size = 100
            """updates between copies to the target network"""

    algorithm = "dqn"
    action_kinds = ("discrete",)
    learner_only = ("target_model",)
    network_signature = "forward(obs) -> Q values [rows, actions]"
    optimizer: Optimizer

    def build_model(self, inputs: int, settings: Settings.Model) -> nn.Module:
        return QNetwork(inputs, self.action_size, settings, self.settings.get("atoms"))

    def check_model(self, obs: NetworkInput, rows: int) -> None:
        atoms = [self.settings.atoms] if "atoms" in self.settings else []
        expect_shape("the output", self.model(obs), (rows, self.action_size, *atoms))

    def build_learner(self) -> None:
        self.target_model = make_target(self.model)
        self.optimizer = self.make_optimizer(self.model.parameters())

    def q_values(self, output: Tensor) -> Tensor:
        """Reduce the network's output to Q values. A distributional subclass reduces the last axis, of its atoms."""
        return output

    def actor_outputs(self, obs: NetworkInput) -> Tensor:
        return self.q_values(self.model(obs))

    def state_value(self, obs: NetworkInput, mask: Tensor | None) -> Tensor:
        return masked(self.q_values(self.model(obs)), mask).amax(dim=1)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        with noise(None, *[self.model, self.target_model] * self.settings.model.noisy):
            loss, metrics = self.loss(batch)
            return {"loss": loss, **metrics, "grad_norm": self.gradient_step(self.optimizer, loss)}

    def update_targets(self) -> None:
        if self.updates % self.settings.learn.target_update_every == 0:
            sync_target(self.target_model, self.model)

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the weighted mean of the `row_losses`, and the metrics."""
        with torch.no_grad():
            next_output = chooser = self.target_model(batch.next_obs)
            if self.settings.double:
                with eval_mode(self.model):
                    chooser = self.model(batch.next_obs)
            best = masked(self.q_values(chooser), optional_column(batch, "next_action_mask")).argmax(dim=1)
        rows = torch.arange(len(best), device=best.device)
        taken = self.model(batch.obs)[rows, batch.action.long()]
        losses, errors = self.row_losses(batch, taken, next_output[rows, best])
        weight, metrics = row_weights(batch), {"q_value": self.q_values(taken.detach()).mean()}
        return weighted_mean(losses, weight), metrics if weight is None else metrics | {"td_error": errors.detach()}

    def row_losses(self, batch: Batch, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss and TD error.

        `taken` is the network's output for the row's action, and `following` the target's for the best next action.
        """
        return huber_td_loss(taken, td_target(batch, following, self.settings.gamma))
