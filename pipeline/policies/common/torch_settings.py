"""Keeps a policy from torch's process-wide settings, which a program may have changed for its env or for other work."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

from pipeline.data import trees
from pipeline.data.batch import Batch, to_dict
from pipeline.kernel.errors import log

P = ParamSpec("P")
T = TypeVar("T")


def are_usual() -> bool:
    """Tell quickly that no setting would matter. A default device is one of torch's function modes."""
    return torch.get_default_dtype() is torch.float32 and not (
        torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled() or torch._C._len_torch_function_stack()
    )


@contextmanager
def usual_settings() -> Iterator[None]:
    """In the block, new tensors are float32, on the CPU and fit for autograd, and nothing is autocast."""
    with ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        # Autocast keeps its rounded copies of the weights until its block ends, so it would hide all updates.
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            _warn_of_autocast()
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def with_usual_settings(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if are_usual():
            return function(*args, **kwargs)
        with usual_settings():
            return function(*args, **kwargs)

    return call


def fit_for_autograd(data: Any) -> Any:
    """Copy the tensors that were made in inference mode, at any depth of batches, lists and dicts."""
    if isinstance(data, Batch):
        return Batch(fit_for_autograd(to_dict(data)))
    if type(data) is dict:
        return trees.map_leaves(fit_for_autograd, data)
    if type(data) is list:
        return list(map(fit_for_autograd, data))
    return data.clone() if isinstance(data, torch.Tensor) and data.is_inference() else data


@functools.cache
def _warn_of_autocast() -> None:
    log.warning("torch.autocast is on, but a policy switches it off for itself. Set precision=bfloat16 in its place.")
