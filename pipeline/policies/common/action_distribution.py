"""The distribution over a model's action space, for actors that learn from log-probabilities."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pipeline.connectors.stages.action_packing import PackedActions, choices_and_dimensions
from pipeline.data.spaces import Space
from pipeline.models.distributions import Categorical, Gaussian, Mixed, TensorOrArray, masked
from pipeline.policies.common.checks import expect_shape


class ActionDistribution:
    """Picks `Categorical`, `Gaussian` or `Mixed` for an action space, and checks and masks a network's outputs."""

    def __init__(self, space: Space) -> None:
        choices, self.dimensions = choices_and_dimensions(space)
        self.logits, self.is_packed = sum(choices), isinstance(space, PackedActions)
        kind = Gaussian() if not choices else Mixed(choices, self.dimensions) if self.is_packed else Categorical()
        self.output_names, self.best, self.sample = kind.output_names, kind.best, kind.sample
        self.log_prob_and_entropy = kind.log_prob_and_entropy

    def check(self, outputs: Sequence[Tensor], rows: int) -> None:
        if self.logits:
            expect_shape("logit", outputs[0], (rows, self.logits))
        if size := self.dimensions:
            expect_shape("mean", outputs[-2], (rows, size))
            expect_shape("log_std", outputs[-1], (rows, size), (size,), (1, size))

    def shaped(self, outputs: Sequence[TensorOrArray], mask: TensorOrArray | None = None) -> list[TensorOrArray]:
        """Apply the mask to a network's outputs, and expand a log std that all rows share."""
        shaped: list[Any] = [masked(outputs[0], mask), *outputs[1:]]
        if self.dimensions and shaped[-1].shape != shaped[-2].shape:
            shaped[-1] = shaped[-1].expand_as(shaped[-2])
        return shaped
