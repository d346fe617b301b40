"""REDQ (Chen et al., 2021), as an algorithm of your own: rlpipe train examples/redq.py"""

import torch

from pipeline.config import CriticLearn, CriticModel, OffPolicySettings, Size
from pipeline.models import (
    Critics,
    GaussianActor,
    eval_mode,
    make_target,
    parameters_of,
    row_weights,
    squashed_gaussian,
    stacked,
    sync_target,
    td_target,
    weighted_mean,
)
from pipeline.policies import Policy


class REDQ(Policy):
    """SAC with many critics and many updates a step. Each target is the lowest of a random few critics."""

    class Settings(OffPolicySettings):
        class Model(CriticModel, OffPolicySettings.Model):
            critics: Size = 10

        class Learn(CriticLearn, OffPolicySettings.Learn):
            update_per_collect: Size = 20
            subset: Size = 2  # The critics in each target.

    action_kinds = ("bounded_box",)

    def build_model(self, inputs, settings):
        return {
            "actor": GaussianActor(inputs, self.action_size, settings),
            "critic": Critics(inputs + self.action_size, settings),
        }

    def build_learner(self):
        of_critic, of_actor = parameters_of(self.model, "critic", "actor")
        self.target_critic = make_target(self.model.critic)
        self.log_alpha = torch.zeros(1, device=self.device, requires_grad=True)
        self.actor_optimizer = self.make_optimizer(of_actor)
        self.critic_optimizer = self.make_optimizer(of_critic, self.settings.learn.critic_lr)
        self.alpha_optimizer = self.make_optimizer([self.log_alpha], plain_adam=True)

    def actor_outputs(self, obs):
        return self.model.actor(obs)

    def best_action(self, outputs, mask):
        mean, _ = outputs
        return mean.tanh()

    def explore(self, outputs, mask, draws):
        action, _ = squashed_gaussian(*outputs, noise=draws)
        return action

    def update(self, batch):
        settings, weight, alpha = self.settings.learn, row_weights(batch), self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, next_logp = squashed_gaussian(*self.model.actor(batch.next_obs))
            next_q = stacked(self.target_critic(batch.next_obs, next_action))
            lowest = next_q[torch.randperm(len(next_q))[: settings.subset]].amin(dim=0)
            target = td_target(batch, lowest - alpha * next_logp, self.settings.gamma)
        errors = stacked(self.model.critic(batch.obs, batch.action)) - target
        critic_loss = weighted_mean(errors.square(), weight).sum()
        self.gradient_step(self.critic_optimizer, critic_loss)
        metrics = {"critic_loss": critic_loss, "td_error": errors.abs().mean(dim=0)}

        if (self.updates + 1) % settings.update_per_collect == 0:  # The actor moves once for each env step.
            action, logp = squashed_gaussian(*self.model.actor(batch.obs))
            with eval_mode(self.model.critic):
                mean_q = stacked(self.model.critic(batch.obs, action)).mean(dim=0)
            actor_loss = weighted_mean(alpha * logp - mean_q, weight)
            self.gradient_step(self.actor_optimizer, actor_loss)
            self.gradient_step(self.alpha_optimizer, self.log_alpha.sum() * (self.action_size - logp.detach().mean()))
            metrics |= {"actor_loss": actor_loss, "alpha": alpha}
        return metrics

    def update_targets(self):
        sync_target(self.target_critic, self.model.critic, self.settings.learn.tau)


config = dict(
    max_env_step=4_000,
    env=dict(id="Pendulum-v1"),
    eval=dict(every=1_000),
    policy=dict(type="redq:REDQ", random_collect_size=500, learn=dict(lr=1e-3, batch_size=128, update_per_collect=5)),
)
