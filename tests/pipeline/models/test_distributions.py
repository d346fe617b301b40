import math

import numpy as np
import pytest
import torch
from torch import distributions

from pipeline.models.distributions import Categorical, Gaussian, Mixed, squashed_gaussian


def test_categorical_samples_follow_the_softmax():
    logits = np.tile(np.log(np.array([1, 2, 5], np.float32)), (40_000, 1))
    counts = np.bincount(Categorical().sample([logits], np.random.default_rng(0)))
    assert counts / 40_000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)


def test_categorical_density_with_an_action_ruled_out():
    logits = torch.tensor([[0.0, np.log(3), -np.inf]], requires_grad=True)
    logp, entropy = Categorical().log_prob_and_entropy([logits], torch.tensor([1]))
    assert (logp.item(), entropy.item()) == pytest.approx((np.log(0.75), 0.562335))
    (logp + entropy).backward()
    assert logits.grad.isfinite().all()


def test_gaussians_agree_with_torch_distributions():
    mean, log_std, noise = torch.randn(3, 7, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) / 2
    normal = distributions.Normal(mean, log_std.exp())
    logp, entropy = Gaussian().log_prob_and_entropy([mean, log_std], noise)
    torch.testing.assert_close((logp, entropy), (normal.log_prob(noise).sum(1), normal.entropy().sum(1)))
    action, logp = squashed_gaussian(mean, log_std, noise)
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.testing.assert_close(logp, squashed.log_prob(action).sum(1))


def test_gaussian_samples_have_the_mean_and_spread():
    outputs = [np.full((40_000, 1), 3, np.float32), np.full((40_000, 1), np.log(2), np.float32)]
    samples = Gaussian().sample(outputs, np.random.default_rng(0))
    assert (samples.mean(), samples.std()) == pytest.approx((3, 2), abs=0.03)


def test_a_mixed_actions_log_probability_and_entropy_are_sums_over_its_parts():
    outputs = torch.tensor([[1.0, 3, 1, 1, 2]]).log(), torch.tensor([[1.0]]), torch.tensor([[math.log(2)]])
    logp, entropy = Mixed([2, 3], 1).log_prob_and_entropy(outputs, torch.tensor([[1.0, 2, 3]]))
    gaussian = math.log(2 * math.sqrt(2 * math.pi))
    assert logp.item() == pytest.approx(math.log(0.75 * 0.5) - 0.5 - gaussian)
    assert entropy.item() == pytest.approx(math.log(4) - 0.75 * math.log(3) + 1.5 * math.log(2) + gaussian + 0.5)
