"""Gradient steps that never wait for the device."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.kernel.errors import UsageError
from pipeline.models.optimizers import FlatAdam, Optimizer, check_finite, parameters_in


class _Averaging(Protocol):
    """What a step needs of the learners that share an update."""

    def average(self, tensors: Sequence[Tensor]) -> None: ...


def detached(metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Detach the metrics, and copy those that may be views of a parameter, which later steps would change."""
    return {
        name: value if not isinstance(value, Tensor) else value.detach().clone() if _is_view(value) else value.detach()
        for name, value in metrics.items()
    }


def _number(value: object) -> object:
    return value.item() if isinstance(value, Tensor | np.generic) else value


def _is_view(value: Tensor) -> bool:
    return value.untyped_storage().nbytes() > value.nbytes


class GradientSteps:
    """Takes the gradient steps of one call to `learn`.

    A step whose loss or gradient is not finite is skipped on the device, as are all that follow.
    `finish` then reports it, with the one read that also fetches the metrics.
    """

    def __init__(self, learners: _Averaging | None = None) -> None:
        self._learners = learners
        self._steps: list[tuple[Optimizer, Tensor, Tensor]] = []
        self._has_failed: Tensor | None = None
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
            optimizer.clip_and_step(norm, max_norm, self._record(optimizer, loss.detach(), norm))
        else:
            norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
            if not self._record(optimizer, loss.detach(), norm):  # A torch optimizer can't skip on the device.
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

    def finish(self, metrics: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Any]]:
        """Return the metrics as Python numbers, or raise `TrainingError` if a step was skipped."""
        flag = torch.zeros(()) if self._has_failed is None else self._has_failed.reshape(())
        for name, value in (metrics[0] if metrics else {}).items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise UsageError(f"The metric {name!r} has the shape {list(value.shape)}. Return its mean.")

        def is_like_flag(value: object) -> bool:
            return type(value) is Tensor and value.dtype is flag.dtype and value.device == flag.device

        with torch.no_grad():
            scalars = [
                value.reshape(()) if value.ndim else value
                for each in metrics
                for value in each.values()
                if is_like_flag(value)
            ]
            values = iter(torch.stack([flag, *scalars]).tolist())
        if next(values):
            self._raise()
        return [
            {name: next(values) if is_like_flag(value) else _number(value) for name, value in each.items()}
            for each in metrics
        ]

    def _average_gradient(self, optimizer: Optimizer, *hook_arguments: object) -> None:
        if self._learners is not None and not self._is_averaged:
            self._learners.average([each.grad for each in parameters_in(optimizer) if each.grad is not None])

    def _record(self, optimizer: Optimizer, loss: Tensor, norm: Tensor) -> Tensor:
        """Record a step, and return a flag that is 1 if it or an earlier one has failed, and else 0."""
        self._steps.append((optimizer, loss, norm))
        flag = (loss + norm).float().mul_(0).nan_to_num_(1.0)
        self._has_failed = flag if self._has_failed is None else torch.maximum(flag, self._has_failed)
        return self._has_failed

    def _raise(self) -> None:
        first = next(at for at, (_, loss, norm) in enumerate(self._steps) if not (loss + norm).isfinite())
        for optimizer, _, _ in self._steps[first:]:
            if isinstance(optimizer, FlatAdam):
                optimizer.steps -= 1
        _, loss, _ = self._steps[first]
        check_finite("loss", float(loss))
        check_finite("gradient", math.nan)
