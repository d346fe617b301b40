"""Refuses a policy that does not fit its env, its device or its network, before any training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from gymnasium import spaces

from pipeline.connectors import Connectors
from pipeline.connectors.stages.action_packing import choices_and_dimensions
from pipeline.connectors.stages.actions import bounded_dimensions
from pipeline.data.batch import Batch, to_dict
from pipeline.data.spaces import Space, allocate
from pipeline.data.trees import leaves
from pipeline.kernel.errors import ConfigError

_ALGORITHMS_FOR = {
    "Discrete": ["ppo", "dqn", "a2c", "impala", "c51", "qrdqn", "discrete_sac", "bc"],
    "bounded Box": ["ppo", "sac", "a2c", "impala", "td3", "ddpg", "bc", "iql", "cql"],
    "unbounded Box": ["ppo", "a2c", "impala", "bc"],
    "MultiDiscrete, MultiBinary or mixed": ["ppo", "a2c", "impala", "bc"],
}


def check_action_space(algorithm: str, space: Space, env_space: Space) -> None:
    """Refuse actions that the algorithm can't take. `space` is what the connectors make of `env_space`."""
    if isinstance(space, spaces.Discrete):
        kind = "Discrete"
    elif choices_and_dimensions(space)[0] or not isinstance(space, spaces.Box):
        kind = "MultiDiscrete, MultiBinary or mixed"
    else:
        kind = "bounded Box" if bounded_dimensions(space).all() else "unbounded Box"
    if algorithm not in _ALGORITHMS_FOR[kind]:
        takes = " or ".join(name for name, algorithms in _ALGORITHMS_FOR.items() if algorithm in algorithms)
        raise ConfigError(
            f"policy.type: {algorithm} needs {takes} actions, but this env's are {env_space}. "
            f"Use policy.type={' or '.join(_ALGORITHMS_FOR[kind])}."
        )


def check_flat(space: Space) -> None:
    """Refuse observations that are not as `Flatten` leaves them: a vector, or a Dict of a vector and images."""
    parts = space.spaces if isinstance(space, spaces.Dict) and "image0" in space.spaces else {"vector": space}
    for name, part in parts.items():
        if not (isinstance(part, spaces.Box) and len(part.shape) == (1 if name == "vector" else 3)):
            raise ConfigError(
                f"policy.connectors.env_to_model: the stock networks take a flat vector, but the stages give {space}. "
                "Put Flatten after those that change the shape."
            )


def check_connected(obs: object, space: Space, rows: int) -> None:
    """Refuse stages whose output `obs` does not have the shapes of the space that they declare."""
    tensors = to_dict(obs) if isinstance(obs, Batch) else obs
    got, declared = (
        {path: tuple(leaf.shape) for path, leaf in leaves(tree, "obs")} for tree in (tensors, allocate(space, rows))
    )
    if got != declared:
        raise ConfigError(
            f"policy.connectors.env_to_model: the stages make {got} of {rows} rows, but declare {declared}. A stage "
            "that changes shapes is a Connector whose adapt(observation_space, action_space) returns the new spaces."
        )


def check_no_history_stages(connectors: Connectors, user: str) -> None:
    """Refuse stages such as `FrameStack`, which follow one agent's steps and so can't serve joint steps."""
    if stages := connectors.at_collection:
        raise ConfigError(
            f"policy.connectors.env_to_model: {user} can't use {stages[-1].name}. "
            "For memory, set policy.model.recurrent."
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


def expect_shape(name: str, output: object, *allowed: tuple[int, ...]) -> None:
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"{name} is a {type(output).__name__}, not a tensor")
    if output.shape not in allowed:
        raise ValueError(f"{name} has shape {list(output.shape)}, not {list(allowed[0])}")


def expect_tuple(outputs: object, *names: str) -> None:
    if not isinstance(outputs, tuple | list) or len(outputs) != len(names):
        raise TypeError(f"it did not return the tuple ({', '.join(names)})")
