"""Gradient steps that never wait for the device."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.kernel.errors import UsageError
from pipeline.models.optimizers import FlatAdam, Optimizer, not_finite, parameters_in

_BAD_LOSS, _BAD_GRADIENT = 1.0, 2.0  # The codes of a failure. 0 is none.
_CULPRITS = {_BAD_LOSS: "loss", _BAD_GRADIENT: "gradient"}


class _Averaging(Protocol):
    """What a step needs of the learners that share an update."""

    def average(self, tensors: Sequence[Tensor]) -> None: ...


class GradientSteps:
    """Takes the gradient steps of an update.

    A step whose loss or gradient is not finite is skipped on the device, as are all that follow. `failure` is the code
    of the first, also of an earlier update's, and `as_numbers` reports it with the read that fetches the metrics.
    """

    def __init__(self, learners: _Averaging | None = None, failure: Tensor | None = None) -> None:
        self._learners, self.failure = learners, failure
        self._is_averaged = False

    def step(self, optimizer: Optimizer, loss: Tensor, max_norm: float | None) -> Tensor:
        """Take one clipped step on `loss` with this optimizer's parameters only, and return the gradient's norm."""
        parameters = parameters_in(optimizer)
        for parameter in parameters:
            parameter.grad = None
        torch.autograd.backward(loss, inputs=[parameter for parameter in parameters if parameter.requires_grad])
        self._average_gradient(optimizer)
        if isinstance(optimizer, FlatAdam):
            norm = optimizer.gather_gradient()
            optimizer.clip_and_step(norm, max_norm, self._noted(loss.detach(), norm).clamp(max=1))
            return norm
        norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
        if (failure := self._noted(loss.detach(), norm)) != 0:  # A torch optimizer can't skip on the device.
            raise not_finite(_CULPRITS[float(failure)])
        self._is_averaged = True
        optimizer.step()
        self._is_averaged = False
        return norm

    @contextmanager
    def watching(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        """Inside the block, average the gradient over the learners before a plain `optimizer.step()` too."""
        with ExitStack() as hooks:
            for optimizer in () if self._learners is None else optimizers:
                hooks.enter_context(optimizer.register_step_pre_hook(self._average_gradient))
            yield

    def _average_gradient(self, optimizer: Optimizer, *hook_arguments: object) -> None:
        if self._learners is not None and not self._is_averaged:
            self._learners.average([each.grad for each in parameters_in(optimizer) if each.grad is not None])

    def _noted(self, loss: Tensor, norm: Tensor) -> Tensor:
        # Times 0, what is finite gives 0 and all else NaN.
        code = norm.float().mul(0).nan_to_num_(_BAD_GRADIENT).add_(loss.reshape(()).mul(0)).nan_to_num_(_BAD_LOSS)
        self.failure = code if self.failure is None else torch.where(self.failure == 0, code, self.failure)
        return self.failure


def raise_for(failure: float | None) -> None:
    if failure:
        raise not_finite(_CULPRITS[failure])


def detached(metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Detach the metrics, and copy them, since one may be a view of a parameter, which later steps would change."""
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in metrics.items()}


def as_numbers(metrics: Sequence[Mapping[str, Any]], failure: Tensor | None) -> list[dict[str, Any]]:
    """Return each update's metrics as Python numbers, or raise `TrainingError` if a step was skipped."""
    if failure is not None:

        def is_like_failure(value: object) -> bool:
            return type(value) is Tensor and (value.dtype, value.device, value.numel()) == (
                failure.dtype,
                failure.device,
                1,
            )

        scalars = [value.reshape(()) for each in metrics for value in each.values() if is_like_failure(value)]
        read = iter(torch.stack([failure, *scalars]).tolist())
        raise_for(next(read))
        metrics = [
            {name: next(read) if is_like_failure(value) else value for name, value in each.items()} for each in metrics
        ]
    numbers = list(map(dict, metrics))
    for each in numbers:
        for name, value in each.items():
            if type(value) is not float:
                each[name] = _number(name, value)
    return numbers


def _number(name: str, value: object) -> object:
    if not isinstance(value, (np.ndarray, Tensor, np.generic)):
        return value
    if math.prod(value.shape) != 1:
        raise UsageError(f"The metric {name!r} has the shape {list(value.shape)}. Return its mean.")
    return value.item()
