"""The distribution over a model's action space, for actors that learn from log-probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.connectors.stages.action_packing import PackedActions, choices_and_dimensions
from pipeline.data.spaces import Space
from pipeline.models.distributions import Categorical, Gaussian, Mixed, TensorOrArray, masked
from pipeline.models.shapes import expect_shape


class ActionDistribution:
    """A categorical for each discrete choice of an action space, and a Gaussian for its continuous dimensions.

    Its outputs are the `logits` of all choices side by side, if there are any, and then the mean and the log std of
    the `dimensions`, if there are any.
    """

    def __init__(self, space: Space) -> None:
        choices, self.dimensions = choices_and_dimensions(space)
        self.logits, self.is_packed = sum(choices), isinstance(space, PackedActions)
        kind = Gaussian() if not choices else Mixed(choices, self.dimensions) if self.is_packed else Categorical()
        self._kind, self.output_names, self.best, self.sample = kind, kind.output_names, kind.best, kind.sample
        self.sample_with = kind.sample_with

    def draws(self, rng: np.random.Generator, steps: int, rows: int) -> np.ndarray:
        """Draw what `sample_with` takes, in one call, so that many steps at once get the numbers of one at a time."""
        if not self.dimensions:
            return rng.gumbel(size=(steps, rows, self.logits))
        normal = rng.standard_normal((steps, rows, 2 * self.logits + self.dimensions), np.float32)
        if not self.logits:
            return normal
        one, other, rest = np.split(normal, [self.logits, 2 * self.logits], axis=2)
        return np.concatenate([-np.log((one**2 + other**2) / 2), rest], axis=2)  # That half sum is exponential.

    def log_prob_and_entropy(
        self, outputs: Sequence[Tensor], action: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each action's log-probability and each row's entropy, both [rows]."""
        return self._kind.log_prob_and_entropy(self.shaped(outputs, mask), action)

    def check(self, outputs: Sequence[Tensor], rows: int) -> None:
        """Raise if a network's outputs for this many rows have the wrong shapes."""
        if self.logits:
            expect_shape("logit", outputs[0], (rows, self.logits))
        if size := self.dimensions:
            expect_shape("mean", outputs[-2], (rows, size))
            expect_shape("log_std", outputs[-1], (rows, size), (size,), (1, size))

    def shaped(self, outputs: Sequence[TensorOrArray], mask: TensorOrArray | None = None) -> list[TensorOrArray]:
        """Apply the mask to a network's outputs, and expand a log std that all rows share."""
        shaped: list[Any] = [masked(outputs[0], mask), *outputs[1:]]
        if self.dimensions and isinstance(shaped[-1], Tensor) and shaped[-1].shape != shaped[-2].shape:
            shaped[-1] = shaped[-1].expand_as(shaped[-2])
        return shaped
