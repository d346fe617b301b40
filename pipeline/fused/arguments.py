"""What goes into a fused function and what comes out: nested dicts and sequences of arrays and numbers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Leaf = np.ndarray | float
_IN_SIGNATURE = frozenset({bool, int, str, type(None)})


class Unfusable(Exception):
    """Says why a step, or this call of it, runs eagerly."""


def split(args: Iterable[Any], signature: list[object], leaves: list[Leaf]) -> None:
    """Sort arguments into what a program is specific to, and the arrays and floats that it takes at each call."""
    for each in args:
        kind = type(each)
        if kind is Tensor and not each.requires_grad:
            each, kind = each.numpy(), np.ndarray
        if kind is np.ndarray:
            signature += each.shape, each.dtype
            leaves.append(each)
        elif kind is dict:
            signature.append(tuple(each))
            split(each.values(), signature, leaves)
        elif kind is float:
            signature.append(kind)
            leaves.append(each)
        elif kind in _IN_SIGNATURE:
            signature += kind, each
        elif kind is tuple or kind is list:
            signature += kind, len(each)
            split(each, signature, leaves)
        else:
            raise Unfusable(f"it is given a {kind.__name__}{' that requires a gradient' * isinstance(each, Tensor)}")


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    if isinstance(tree, Mapping):
        return {name: map_leaves(function, each) for name, each in tree.items()}
    if type(tree) is list or type(tree) is tuple:
        return type(tree)(map_leaves(function, each) for each in tree)
    return function(tree)


def as_tensor(value: object) -> object:
    if type(value) is not np.ndarray:
        return value
    return torch.from_numpy(value if value.flags.c_contiguous and value.flags.writeable else value.copy())


def as_array(value: object) -> object:
    """Copy a tensor to an array, or to a number if it has no dimensions."""
    return value if not isinstance(value, Tensor) else value.numpy(force=True).copy() if value.ndim else value.item()
