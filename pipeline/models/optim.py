"""Adam on one flat buffer, which the autograd and fused paths share."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.errors import TrainingError, UsageError

BETAS = (0.9, 0.999)
_FLUSH_EVERY = 256  # Too few steps for what a flush leaves to decay below 1e-38.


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
        if not self.parameters or any(parameter.dtype != torch.float32 for parameter in self.parameters):
            raise UsageError("The network needs parameters to train, all of them float32. Call .float() on it.")
        self.weights = gather_parameters(self.parameters)
        self.gradient, self.mean, self.variance = (torch.zeros_like(self.weights) for _ in range(3))
        self._weight_views = _views_of(self.weights, self.parameters)
        self._gradient_views = _views_of(self.gradient, self.parameters)

    def begin_step(self) -> tuple[float, float]:
        """Count a step. Returns its size, and the bias correction of the root of the variance."""
        self.steps += 1
        if self.steps % _FLUSH_EVERY == 0:
            # The moments of a dead unit decay into denormals, which are many times slower.
            self.mean.masked_fill_(self.mean.abs() < 1e-25, 0.0)
            self.variance.masked_fill_(self.variance < 1e-30, 0.0)
        return self.lr / (1 - BETAS[0] ** self.steps), math.sqrt(1 - BETAS[1] ** self.steps)

    @torch.no_grad()
    def clip_and_step(self, max_norm: float | None) -> float:
        """Step along the parameters' `.grad`, and return its norm before clipping."""
        self._adopt_parameters()
        idle = []
        for parameter, view in zip(self.parameters, self._gradient_views, strict=True):
            if parameter.grad is None:
                view.zero_()
                idle.append((parameter, parameter.clone()))
            else:
                view.copy_(parameter.grad.to_dense())
        norm = float(torch.linalg.vector_norm(self.gradient))
        gradient = self.gradient.mul_(clip_factor(norm, max_norm))
        step_size, correction = self.begin_step()
        self.mean.lerp_(gradient, 1 - BETAS[0])
        self.variance.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        self.weights.addcdiv_(self.mean, self.variance.sqrt().div_(correction).add_(self.eps), value=-step_size)
        for parameter, before in idle:  # Momentum must not move a frozen parameter.
            parameter.copy_(before)
        return norm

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


def check_finite(what: str, value: float) -> float:
    """Stops the run before an update would ruin the weights."""
    if not math.isfinite(value):
        raise TrainingError(
            f"The {what} is not finite, so this update was not applied. "
            "Look for NaN or huge observations and rewards, or lower policy.learn.lr."
        )
    return value


def clip_factor(norm: float, max_norm: float | None) -> float:
    """What a gradient of this norm is scaled by. Stops the run if it would ruin the weights."""
    check_finite("gradient", norm)
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))


def descend(optimizer: Optimizer, loss: Tensor, max_norm: float | None, learners: Any = None) -> float:
    """One clipped step on `loss`, which moves this optimizer's parameters only. Returns the gradient's norm."""
    check_finite("loss", loss.item())
    if isinstance(optimizer, FlatAdam):
        parameters = optimizer.parameters
    else:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = None
    torch.autograd.backward(loss, inputs=[parameter for parameter in parameters if parameter.requires_grad])
    if learners is not None:
        learners.average([parameter.grad for parameter in parameters if parameter.grad is not None])
    if isinstance(optimizer, FlatAdam):
        return optimizer.clip_and_step(max_norm)
    norm = float(nn.utils.clip_grad_norm_(parameters, max_norm or math.inf))
    clip_factor(norm, max_norm)
    optimizer.step()
    return norm
