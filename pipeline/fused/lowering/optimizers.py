"""Torch's single-kernel Adam and AdamW."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from pipeline.fused.ir.expressions import load, scalar, where
from pipeline.fused.ir.statements import Loop, Store
from pipeline.fused.ir.views import View
from pipeline.fused.lowering.rules import RULES, Number, operand, require

Views = Sequence[View]


def _adam(
    is_decoupled: bool, out: object, weights: Views, grads: Views, means: Views, variances: Views, highest: Views,
    steps: Views, lr: View | Number, beta1: float, beta2: float, decay: float, eps: float, amsgrad: bool,
    maximize: bool, grad_scale: View | None, found_inf: View | None,
) -> Iterator[Loop]:  # fmt: skip
    require(not (amsgrad or maximize))
    rate = operand(lr, torch.float64)
    for *views, step in zip(weights, grads, means, variances, steps, strict=True):
        before = weight, grad, mean, variance = [load(view) for view in views]
        size, correction = View.new((), weight.dtype), View.new((), weight.dtype)
        of_mean, of_variance = (1 - scalar(beta).apply("pow", load(step)) for beta in (beta1, beta2))
        numbers = (rate / of_mean).to(size.dtype), (1 / of_variance.sqrt()).to(size.dtype)
        yield Loop((), list(map(Store, (size, correction), numbers)))

        unscaled = grad = grad * (1 / operand(grad_scale, grad.dtype)) if grad_scale else grad
        if decay and is_decoupled:
            weight = weight * (1 - rate * scalar(decay))
        elif decay:
            grad = grad + weight * scalar(decay)
        mean = mean + (grad - mean) * scalar(1 - beta1)
        variance = variance * scalar(beta2) + grad * scalar(1 - beta2) * grad
        weight = weight - load(size) * mean / (variance.sqrt() * load(correction) + scalar(eps))
        after = [weight, unscaled, mean, variance]
        if found_inf:
            after = list(map(partial(where, load(found_inf).eq(1)), before, after))
        yield Loop(views[0].shape, list(map(Store, views, after)))


RULES["_fused_adam"], RULES["_fused_adamw"] = partial(_adam, False), partial(_adam, True)
