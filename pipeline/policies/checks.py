"""Refuses a policy that does not fit its env, its device or its network, before any training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from pipeline.batch import to_arrays
from pipeline.connectors.actions import bounded_dimensions
from pipeline.envs.spaces import Space, allocate
from pipeline.errors import ConfigError
from pipeline.trees import leaves

_ALGORITHMS_FOR = {"Discrete": ["ppo", "dqn"], "bounded Box": ["ppo", "sac"], "unbounded Box": ["ppo"]}


def check_action_space(algorithm: str, space: Space, env_space: Space) -> None:
    """`space` is what the connectors make of `env_space`."""
    kind = None
    if isinstance(space, spaces.Discrete):
        kind = "Discrete"
    elif isinstance(space, spaces.Box) and space.dtype.kind == "f":
        kind = "bounded Box" if bounded_dimensions(space).all() else "unbounded Box"
    fitting = _ALGORITHMS_FOR.get(kind or "", [])
    if (like := "ppo" if algorithm == "impala" else algorithm) in fitting:
        return
    takes = " or ".join(name for name, algorithms in _ALGORITHMS_FOR.items() if like in algorithms)
    fix = (
        f"Use policy.type={' or '.join(fitting)}."
        if fitting
        else "Wrap the env so that its actions are Discrete, or a Box of floats."
    )
    raise ConfigError(f"policy.type: {algorithm} needs {takes} actions, but this env's are {env_space}. {fix}")


def check_no_images(space: Space) -> None:
    for path, leaf in leaves(allocate(space, 1), "obs"):
        if leaf.dtype == np.uint8 and leaf.ndim > 2:
            raise ConfigError(
                f"policy.model.network: {path} is an image of shape {leaf.shape[1:]}, and the stock networks are "
                'MLPs. Name a convolutional network as "module:Class", or pass one as model=.'
            )


def check_flat(space: Space) -> None:
    if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
        raise ConfigError(
            f"policy.connectors.env_to_model: the stock networks take a flat vector, but the stages give {space}. "
            "Put Flatten after those that change the shape."
        )


def check_connected(obs: Any, space: Space, rows: int) -> None:
    got, declared = (
        {path: leaf.shape for path, leaf in leaves(tree, "obs")} for tree in (to_arrays(obs), allocate(space, rows))
    )
    if got != declared:
        raise ConfigError(
            f"policy.connectors.env_to_model: the stages make {got} of {rows} rows, but declare {declared}. A stage "
            "that changes shapes is a Connector whose adapt(observation_space, action_space) returns the new spaces."
        )


def check_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device: got {name!r}, but torch sees {torch.cuda.device_count()} GPUs. Use device=cpu.")
    return device


@contextmanager
def trying_network(network: torch.nn.Module, signature: str) -> Iterator[None]:
    """Turn whatever goes wrong on a dummy batch into an error that gives the signature."""
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        raise ConfigError(
            f"policy.model: {type(network).__name__} failed on a dummy batch: {error}\nIt must have {signature}."
        ) from error


def expect_shape(name: str, output: Any, *allowed: tuple[int, ...]) -> None:
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"{name} is a {type(output).__name__}, not a tensor")
    if output.shape not in allowed:
        raise ValueError(f"{name} has shape {list(output.shape)}, not {list(allowed[0])}")


def expect_tuple(outputs: Any, *names: str) -> None:
    if not isinstance(outputs, tuple | list) or len(outputs) != len(names):
        raise TypeError(f"it did not return the tuple ({', '.join(names)})")
