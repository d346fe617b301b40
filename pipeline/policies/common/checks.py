"""Refuses a policy that does not fit its env, its device or its network, before any training."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from gymnasium import spaces

from pipeline.config.algorithms import BUILT_IN, algorithm_class, schema_for
from pipeline.config.schema.common import Family
from pipeline.connectors import Connectors
from pipeline.connectors.stages.action_packing import choices_and_dimensions
from pipeline.connectors.stages.actions import bounded_dimensions
from pipeline.data.batch import Batch, to_dict
from pipeline.data.devices import why_missing
from pipeline.data.spaces import Space, allocate
from pipeline.data.trees import leaves
from pipeline.kernel.errors import ConfigError
from pipeline.policies.common.hooks import Hooks

_NOT_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[2]))
ACTION_KINDS = {
    "discrete": "Discrete",
    "bounded_box": "bounded Box",
    "unbounded_box": "unbounded Box",
    "mixed": "MultiDiscrete, MultiBinary or mixed",
}


def check_action_space(algorithm: str, kinds: Collection[str], space: Space, env_space: Space) -> None:
    """Refuse actions that are of none of these kinds. `space` is what the connectors make of `env_space`."""
    if isinstance(kinds, str) or not set(kinds) <= ACTION_KINDS.keys():
        raise ConfigError(f"policy.type: {algorithm} has action_kinds={kinds!r}. List some of {list(ACTION_KINDS)}.")
    if isinstance(space, spaces.Discrete):
        kind = "discrete"
    elif choices_and_dimensions(space)[0] or not isinstance(space, spaces.Box):
        kind = "mixed"
    else:
        kind = "bounded_box" if bounded_dimensions(space).all() else "unbounded_box"
    if kind not in kinds:
        others = [name for name in BUILT_IN if kind in getattr(algorithm_class(name), "action_kinds", ())]
        if _is_offline(algorithm):  # No other takes a dataset.
            others = list(filter(_is_offline, others))
        raise ConfigError(
            f"policy.type: {algorithm} needs {' or '.join(ACTION_KINDS[each] for each in kinds)} actions, but the "
            f"actions are {env_space}. Use policy.type={' or '.join(others)}."
        )


def _is_offline(algorithm: str) -> bool:
    return schema_for({"policy": {"type": algorithm}}).family is Family.OFFLINE


def check_explore(explore: Callable[..., object], gets_eps: bool) -> None:
    """Refuse an `explore` that can't take what it will be called with."""
    try:
        inspect.signature(explore).bind_partial(None, None, **({"eps": 0.0} if gets_eps else {}))
    except TypeError as error:
        raise ConfigError(
            f"policy.type: it is called as explore(outputs, mask{', eps=...' * gets_eps}), but: {error}."
        ) from None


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
            "For an RNN, set policy.model.recurrent."
        )


def check_device(name: str) -> torch.device:
    if reason := why_missing(device := torch.device(name)):
        raise ConfigError(f"device: got {name!r}, but {reason}. Use device=cpu.")
    return device


def check_weights(network: torch.nn.Module) -> None:
    """Refuse a network that was built under one of torch's settings which leave it unable to learn."""
    for weight in filter(lambda each: not torch.nn.parameter.is_lazy(each), network.parameters()):
        if weight.is_meta or weight.is_inference():
            setting = "with the default device 'meta'" if weight.is_meta else "under torch.inference_mode()"
            raise ConfigError(f"model=: it was built {setting}, so it can't be trained. Build it without that.")


def signature_to_keep(policy: Hooks) -> str:
    """Return what the network must compute, if the user has written it. A built-in one can't have that wrong."""
    is_users = policy.network_was_passed or policy.settings.model.network is not None
    is_built_in = not is_users and getattr(policy.build_model, "__module__", "").startswith("pipeline.")
    return "" if is_built_in else policy.network_signature


@contextmanager
def trying_network(network: torch.nn.Module, signature: str) -> Iterator[None]:
    """Turn whatever goes wrong on a dummy batch into an error that gives the place, and the `signature` if any."""
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_NOT_USERS)
        ]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        advice = f"\nIt must have {signature}." if signature else ""
        if other_dtypes := {each.dtype for each in network.parameters()} - {torch.float32}:
            dtype = other_dtypes.pop()
            advice = (
                f"\nIt has weights in {dtype}, as after torch.set_default_dtype({dtype}), but it is given float32. "
                "Call .float() on it."
            )
        raise ConfigError(
            f"policy.model: {type(network).__name__} failed on a dummy batch: {error}{place}{advice}"
        ) from error
