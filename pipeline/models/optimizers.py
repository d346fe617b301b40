"""Adam on one flat buffer, which the autograd and fused paths share."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pipeline.kernel.errors import TrainingError, UsageError

BETAS = (0.9, 0.999)
_FLUSH_EVERY = 256  # In this many steps, a moment that a flush has left can't decay below 1e-38.


def gather_parameters(parameters: Sequence[Tensor]) -> Tensor:
    """Move the parameters into one new buffer, of which they become views."""
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    for parameter, view in zip(parameters, _views_of(flat, parameters), strict=True):
        parameter.data = view
    return flat


def _views_of(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([parameter.numel() for parameter in parameters])
    return [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]


class FlatAdam:
    """`torch.optim.Adam`, with every parameter moved into one buffer so that a step is a few operations.

    Not a `torch.optim.Optimizer`, because building the first of those imports torch's compiler (1 s).
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float = 1e-8) -> None:
        self.parameters = list(parameters)
        self.lr = lr
        self.eps = eps
        self.steps = 0
        self._step_hooks: OrderedDict[int, Callable[..., None]] = OrderedDict()
        if not self.parameters or any(parameter.dtype != torch.float32 for parameter in self.parameters):
            raise UsageError("The network needs parameters to train, all of them float32. Call .float() on it.")
        self.weights = gather_parameters(self.parameters)
        self.gradient, self.mean, self.variance = (torch.zeros_like(self.weights) for _ in range(3))
        self._weight_views = _views_of(self.weights, self.parameters)
        self._gradient_views = _views_of(self.gradient, self.parameters)

    def begin_step(self) -> tuple[float, float]:
        """Count a step, and return its size and the bias correction for the root of the variance."""
        self.steps += 1
        if self.steps % _FLUSH_EVERY == 0:
            # The moments of a dead unit decay into denormals, which are many times slower.
            self.mean.masked_fill_(self.mean.abs() < 1e-25, 0.0)
            self.variance.masked_fill_(self.variance < 1e-30, 0.0)
        return self.lr / (1 - BETAS[0] ** self.steps), math.sqrt(1 - BETAS[1] ** self.steps)

    def gather_gradient(self) -> Tensor:
        """Copy the parameters' `.grad` into `gradient`, and return its norm."""
        self._adopt_parameters()
        found = [parameter.grad for parameter in self.parameters]
        dense = [
            torch.zeros_like(view) if each is None else each.to_dense() if each.is_sparse else each
            for each, view in zip(found, self._gradient_views, strict=True)
        ]
        torch._foreach_copy_(self._gradient_views, dense)
        norm: Tensor = torch.linalg.vector_norm(self.gradient)
        return norm

    def show_gradient(self) -> None:
        """Make each parameter's `.grad` a view of `gradient`, so that users can inspect a fused update's gradients."""
        if self.parameters[0].grad is not self._gradient_views[0]:
            for parameter, view in zip(self.parameters, self._gradient_views, strict=True):
                parameter.grad = view

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Step along the parameters' `.grad`, as a torch optimizer does."""
        for hook in self._step_hooks.values():
            hook(self)
        norm = self.gather_gradient()
        check_finite("gradient", float(norm))
        self.clip_and_step(norm, None, norm.new_zeros(()))

    def register_step_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        handle = RemovableHandle(self._step_hooks)
        self._step_hooks[handle.id] = hook
        return handle

    def clip_and_step(self, norm: Tensor, max_norm: float | None, is_skipped: Tensor) -> None:
        """Clip `gradient`, which has this `norm`, and step along it, in one kernel; unless `is_skipped` is 1."""
        # Momentum must not move a frozen parameter.
        idle = [
            (view, view.clone())
            for view, each in zip(self._weight_views, self.parameters, strict=True)
            if each.grad is None
        ]
        self.begin_step()
        torch._fused_adam_(
            [self.weights], [self.gradient], [self.mean], [self.variance], [], [norm.new_full((), self.steps)],
            lr=self.lr, beta1=BETAS[0], beta2=BETAS[1], weight_decay=0.0, eps=self.eps, amsgrad=False, maximize=False,
            grad_scale=None if max_norm is None else (norm + 1e-6).div_(max_norm).clamp_(min=1.0), found_inf=is_skipped,
        )  # fmt: skip
        for view, before in idle:
            view.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "lr": self.lr, "mean": self.mean, "variance": self.variance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.lr = state["steps"], state["lr"]
        self.mean.copy_(state["mean"])
        self.variance.copy_(state["variance"])

    def _adopt_parameters(self) -> None:
        """Take back the parameters that were given other memory, as `vector_to_parameters` does."""
        for parameter, view in zip(self.parameters, self._weight_views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())


Optimizer = FlatAdam | torch.optim.Optimizer


def parameters_in(optimizer: Optimizer) -> list[Tensor]:
    if isinstance(optimizer, FlatAdam):
        return optimizer.parameters
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_finite(what: str, value: float) -> float:
    """Return the value, or stop the run if it is not finite, before an update would ruin the weights."""
    if not math.isfinite(value):
        raise TrainingError(
            f"The {what} is not finite, so this update was not applied. "
            "Look for NaN or huge observations and rewards, or lower policy.learn.lr."
        )
    return value
