"""Operations that work alike on NumPy arrays and torch tensors, so that a stage needs one implementation."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from pipeline.data.batch import to_device
from pipeline.data.devices import dtype_on


def as_operand(constant: np.ndarray, values: Any) -> Any:
    """Return the constant as an array if `values` is one, and otherwise as a tensor on the device of `values`."""
    return constant if type(values) is np.ndarray else to_device(torch.as_tensor(constant, device="cpu"), values.device)


def cast(values: Any, dtype: DTypeLike) -> Any:
    if type(values) is np.ndarray:
        return values.astype(dtype, copy=False)
    return values.to(dtype_on(values.device, getattr(torch, np.dtype(dtype).name)))
