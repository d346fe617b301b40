"""What goes into a fused function and what comes out: nested dicts and sequences of arrays and numbers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.fused.ir.expressions import DTYPES

Leaf = np.ndarray | float
_ARRAY = np.ndarray


def split(args: Iterable[Any], signature: list[object], leaves: list[Leaf]) -> str | None:
    """Sort arguments into what a program is specific to, and the arrays and floats that it takes at each call.

    Return what is wrong with one that no program can take.
    """
    for each in args:
        kind = type(each)
        if kind is _ARRAY:
            signature += each.shape, each.dtype
            leaves.append(each)
        elif each is None:
            signature.append(None)
        elif kind is float:
            signature.append(kind)
            leaves.append(each)
        elif kind is dict or kind is tuple or kind is list:
            signature += kind, tuple(each) if kind is dict else len(each)
            if each and (obstacle := split(each.values() if kind is dict else each, signature, leaves)):
                return obstacle
        elif kind in (bool, int, str):
            signature += kind, each
        elif kind is Tensor and each.dtype in DTYPES and each.is_cpu and not each.requires_grad:
            split([each.numpy()], signature, leaves)
        else:
            return f"it is given a {kind.__name__} that is no plain array or number"
    return None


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
