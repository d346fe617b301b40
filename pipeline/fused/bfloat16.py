"""Runs torch's own matrix products and convolutions in bfloat16. What goes in and comes out stays float32."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_LEAST_SIZE = 32  # A narrower product gains nothing, and a network's first and last layers keep their precision.


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Tell whether a device multiplies bfloat16 numbers itself. Elsewhere they would be slower than float32."""
    return torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()


def in_bfloat16(op: Callable[..., Any]) -> Callable[..., Any]:
    """Return an ATen op in a form that rounds its operands, if it is a product."""
    name, _, overload = op.__name__.partition(".")
    return partial(_rounded, op) if name in _PRODUCTS and overload == "default" else op


class Bfloat16Products(TorchDispatchMode):
    """Inside the block, every product is `in_bfloat16`, also those of a backward pass."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return in_bfloat16(func)(*args, **(kwargs or {}))


def _rounded(op: Callable[..., Any], *args: object, **kwargs: object) -> object:
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_narrow = op.__name__.endswith("mm.default") and min(*tensors[-2].shape[-2:], tensors[-1].shape[-1]) < _LEAST_SIZE
    if is_narrow or tensors[0].dtype != torch.float32:
        return op(*args, **kwargs)
    result = op(*(each.bfloat16() if isinstance(each, Tensor) else each for each in args), **kwargs)
    return (
        result.float()
        if isinstance(result, Tensor)
        else tuple(each if each is None else each.float() for each in result)
    )
