"""Where a tree of data lies: as arrays on the host, for which None stands, or as tensors on a device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data import trees
from pipeline.data.batch import Batch, to_arrays, to_device, to_dict
from pipeline.data.trees import Tree

_NUMPY_DTYPES = {getattr(torch, each.name): each for each in map(np.dtype, "?bhiqBHIQefd")}


def accelerator_of(data: object) -> torch.device | None:
    """Return the device of the first tensor in a batch, a tree or a column that does not lie on the CPU, if any."""
    if type(data) is np.ndarray:
        return None
    for _, leaf in trees.leaves(to_dict(data) if isinstance(data, Batch) else data):
        if isinstance(leaf, Tensor) and not leaf.is_cpu:
            return leaf.device
    return None


def placed(data: Any, device: torch.device | None) -> Tree:
    """Convert tensors, arrays, batches or mappings to a plain tree of tensors on this device, or else of arrays."""
    if device is None:
        return to_arrays(data)
    if isinstance(data, Tensor):
        return to_device(data.detach(), device)
    if isinstance(data, Batch | Mapping):
        columns = to_dict(data) if isinstance(data, Batch) else data
        return {name: placed(child, device) for name, child in columns.items()}
    return to_device(np.asarray(data), device)


def read_at_once(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy tensors of any dtypes to the host in one transfer, so that it waits for their device only once."""
    pieces = [each.detach().reshape(-1).contiguous().view(torch.uint8) for each in tensors.values()]
    read = np.split(to_arrays(torch.cat(pieces)), np.cumsum([len(each) for each in pieces[:-1]], dtype=int))
    return {
        name: piece.copy().view(_NUMPY_DTYPES[each.dtype]).reshape(each.shape)
        for (name, each), piece in zip(tensors.items(), read, strict=True)
    }


def placeholders(tree: Tree) -> Tree:
    """Put zeros that take no memory in place of each tensor, for checks of shapes and dtypes that take arrays."""
    if type(tree) is dict:
        return {name: placeholders(child) for name, child in tree.items()}
    if not isinstance(tree, Tensor):
        return np.asarray(tree)
    return np.broadcast_to(np.zeros((), _NUMPY_DTYPES[tree.dtype]), tree.shape)
