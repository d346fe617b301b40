"""Algorithms as users write them, with public imports only."""

import random
from collections import defaultdict

import numpy as np
import torch
from torch import nn

from pipeline.config import EpsGreedySettings, OnPolicySettings, Positive, Scheduled
from pipeline.models import (
    ActorCritic,
    QNetwork,
    distribution_outputs,
    make_target,
    masked,
    optional_column,
    sync_target,
    td_target,
)
from pipeline.policies import DQNPolicy, Policy, QRDQNPolicy


class RunningMean:
    def __init__(self):
        self.mean, self.count = torch.zeros(()), 0

    def add(self, values):
        self.count += 1
        self.mean = self.mean + (values.mean() - self.mean) / self.count


class SoftQ(Policy):
    """Soft Q-learning with a torch optimizer, plain steps, and state of many kinds in its attributes."""

    class Settings(EpsGreedySettings):
        temperature: Scheduled = dict(start=0.2, end=0.1)

        class Learn(EpsGreedySettings.Learn):
            tau: Positive = 0.2

    action_kinds = ("discrete",)
    defaults = {"policy.learn.batch_size": 32, "policy.random_collect_size": 100}
    fixed_keys = ("policy.temperature",)

    def setup(self):
        self.tau, self.jitter = self.settings.learn.tau, 0.01
        self.rewards, self.python_rng = RunningMean(), random.Random(self.cfg.seed)

    def build_model(self, inputs, settings):
        return QNetwork(inputs, self.action_size, settings)

    def build_learner(self):
        self.target = make_target(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-2)

    def explore(self, outputs, mask, eps):
        noisy = outputs[0] + self.jitter * torch.randn_like(outputs[0])
        return {"action": self.exploration(masked(noisy, mask).argmax(1), eps, mask), "top_q": outputs[0].amax(1)}

    def state_value(self, obs, mask):
        return masked(self.model(obs), mask).amax(1)

    def update(self, batch):
        temperature = self.scheduled(self.settings.temperature)
        self.rewards.add(batch.reward)
        self.jitter *= 0.99
        with torch.no_grad():
            next_q = masked(self.target(batch.next_obs), optional_column(batch, "next_action_mask"))
            target = td_target(batch, temperature * (next_q / temperature).logsumexp(1), self.settings.gamma)
            target += 1e-3 * (self.rewards.mean + self.python_rng.random() + torch.rand(()))
        error = self.model(batch.obs).gather(1, batch.action.long()[:, None])[:, 0] - target
        self.optimizer.zero_grad()
        (loss := error.square().mean()).backward()
        self.optimizer.step()
        return {"loss": loss, "td_error": error.abs()}

    def update_targets(self):
        sync_target(self.target, self.model, self.tau)


class VanillaPG(Policy):
    """A policy gradient with importance ratios, for any action space."""

    Settings = OnPolicySettings
    records_distribution = True

    def build_model(self, inputs, settings):
        return ActorCritic(inputs, self.distribution.logits, self.distribution.dimensions, settings)

    def build_learner(self):
        self.optimizer = self.make_optimizer(self.model.parameters())

    def actor_outputs(self, obs):
        return distribution_outputs(self.model, obs)

    def state_value(self, obs, mask):
        return self.model(obs)[-1]

    def update(self, batch):
        *outputs, value = self.model(batch.obs)
        logp, _ = self.distribution.log_prob_and_entropy(outputs, batch.action, optional_column(batch, "action_mask"))
        ratio = (logp - batch.logp).exp()
        loss = -(ratio.clamp(max=1.2) * batch.adv).mean() + (value - batch.value_target).square().mean()
        self.gradient_step(self.optimizer, loss)
        return {"loss": loss, "ratio": ratio.mean()}


class Cautious(QRDQNPolicy):
    def q_values(self, output):
        return output.amin(dim=-1)


class CautiousAsReleased(QRDQNPolicy):
    def _expected(self, output):
        return super()._expected(output.amin(dim=-1, keepdim=True))


class WithGELU(DQNPolicy):
    def build_model(self, inputs, settings):
        return nn.Sequential(nn.Linear(inputs, 16), nn.GELU(), nn.Linear(16, self.action_size))


class PassesGELU(DQNPolicy):
    def __init__(self, cfg, observation_space, action_space):
        network = nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.GELU(), nn.Linear(16, action_space.n))
        super().__init__(cfg, observation_space, action_space, model=network)


class SwapsInGELU(DQNPolicy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.model.layers[1] = nn.GELU()


class Table:
    """Tabular Q-learning in three methods, on the signs of the observation."""

    def __init__(self, cfg, observation_space, action_space):
        self.actions, self.lr, self.seen = action_space, cfg.policy.learn.lr, set()
        self.q, self.rng = defaultdict(lambda: np.zeros(action_space.n)), np.random.default_rng(cfg.seed)

    def collect(self, obs, eps=0.1):
        return {
            "action": [self.actions.sample() if self.rng.random() < eps else self.row(each).argmax() for each in obs]
        }

    def reset(self, env_ids):
        pass

    def learn(self, batch):
        for step in batch:
            target = step.reward + 0.9 * self.row(step.next_obs).max() * ~step.terminated
            self.row(step.obs)[step.action] += 0.1 * (float(target) - self.row(step.obs)[step.action])
            self.seen.add(int(step.action))
        return {"states": len(self.q)}

    def row(self, obs):
        return self.q[tuple((obs > 0).tolist())]


class Linear(nn.Module):
    """REINFORCE in three methods, and the `value` that the on-policy recipe needs."""

    recipe = "middleware.recipes:on_policy"

    def __init__(self, cfg, observation_space, action_space):
        super().__init__()
        self.logits = nn.Linear(observation_space.shape[0], action_space.n)
        self.optimizer = torch.optim.Adam(self.parameters(), 0.05)

    def collect(self, obs):
        return {"action": torch.distributions.Categorical(logits=self.logits(obs)).sample()}

    def greedy(self, obs):
        return {"action": self.logits(obs).argmax(1)}

    def value(self, obs):
        return torch.zeros(len(obs))

    def reset(self, env_ids):
        pass

    def learn(self, batch):
        self.optimizer.zero_grad()
        loss = -(
            torch.distributions.Categorical(logits=self.logits(batch.obs)).log_prob(batch.action) * batch.adv
        ).mean()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}


class SmallEncoder(nn.Module):
    def __init__(self, observation_space, width=6):
        super().__init__()
        self.parts = list(getattr(observation_space, "spaces", ()))
        sizes = [observation_space[key].shape[0] for key in self.parts] or observation_space.shape
        self.layer = nn.Linear(sum(sizes), width)

    def forward(self, obs):
        return self.layer(torch.cat([obs[key] for key in self.parts], dim=1) if self.parts else obs).tanh()
