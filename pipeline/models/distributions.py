"""Action distributions as plain functions of a network's outputs.

`torch.distributions` costs more than a small network does. Acting works on NumPy arrays and
draws from the caller's generator; learning works on tensors.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """Outputs: logits [rows, actions]."""

    output_names: tuple[str, ...] = ("logit",)

    def sample(self, outputs: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        noisy = rng.gumbel(size=outputs[0].shape)
        noisy += outputs[0]
        return np.asarray(noisy.argmax(1))

    def log_prob_and_entropy(self, outputs: Sequence[Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = outputs[0].log_softmax(dim=1)
        # The clamp keeps 0 * -inf out of the entropy, for a network that rules actions out.
        entropy = -(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(dim=1)
        return log_probs.gather(1, action.long().unsqueeze(1)).squeeze(1), entropy


class Gaussian:
    """Outputs: mean and log std, each [rows, dimensions]."""

    output_names: tuple[str, ...] = ("mean", "log_std")

    def sample(self, outputs: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        mean, log_std = outputs
        return np.asarray(mean + np.exp(log_std) * rng.standard_normal(mean.shape, dtype=np.float32))

    def log_prob_and_entropy(self, outputs: Sequence[Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs
        noise = (action - mean) * torch.exp(-log_std)
        return _log_density(noise, log_std).sum(dim=1), (log_std + 0.5 + _LOG_SQRT_2PI).sum(dim=1)


def best_allowed(scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Each row's highest-scoring action among those that `mask` allows. Both are [rows, actions]."""
    return np.asarray((scores if mask is None else np.where(mask, scores, -np.inf)).argmax(1))


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """`tanh(mean + std * noise)` [rows, dimensions], and its log-probability [rows]."""
    raw = mean + log_std.exp() * noise
    # log(1 - tanh(raw)^2), in a form that stays exact where tanh saturates.
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
    return torch.tanh(raw), (_log_density(noise, log_std) - log_slope).sum(dim=1)


def _log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * noise.square() - log_std - _LOG_SQRT_2PI
