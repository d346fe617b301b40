"""What collectors and evaluators need of a policy, as a copy that no update can reach."""

import copy
from typing import Any

import numpy as np
import torch

from pipeline import UsageError
from pipeline.connectors import Connectors
from pipeline.data import trees
from pipeline.policies.stock import StockPolicy
from pipeline.runs.checkpoints.encoding import decode, encode

Packed = tuple[Any, dict[str, np.ndarray]]
Weights = list[dict[Any, Packed]]  # For each policy, its parts.


def packed(state: Any) -> Packed:
    """As arrays, which pickle many times faster than tensors."""
    found: dict[str, Any] = {}
    plain = encode(state, found)
    return plain, {
        name: np.array(each if type(each) is np.ndarray else each.numpy(force=True)) for name, each in found.items()
    }


def unpacked(state: Packed) -> Any:
    return decode(copy.deepcopy(state[0]), {name: torch.tensor(each) for name, each in state[1].items()})


def weights_of(policies: list[Any]) -> Weights:
    return [{key: packed(state) for key, state in _states(policy).items()} for policy in policies]


def load_weights(policies: list[Any], weights: Weights, before: Weights | None = None) -> None:
    """Of a policy of your own, only what differs from `before` is loaded. What the learner leaves alone, such
    as the stream that it explores with or a state for each env, thus stays this node's."""
    if len(policies) != len(weights):
        raise UsageError(
            f"The learner sent the weights of {len(weights)} policies, but this node has {len(policies)}. "
            "Add the same middleware on every node, in place of `if task.has_role`."
        )
    for policy, own, earlier in zip(policies, weights, before or [{}] * len(weights), strict=True):
        is_plain = isinstance(policy, StockPolicy | torch.nn.Module)
        changed = {key: state for key, state in own.items() if is_plain or not _is_same(state, earlier.get(key))}
        try:
            _load(policy, {key: unpacked(state) for key, state in changed.items()})
        except RuntimeError as error:
            raise UsageError(
                f"The learner's weights don't fit this node's policy. Do its env's spaces differ?\n{error}"
            ) from None


def _states(policy: Any) -> dict[Any, Any]:
    if isinstance(policy, StockPolicy):
        return {"model": policy.model.state_dict(), "connectors": policy.connectors.state_dict()}
    if _has_state_dicts(policy):
        state = policy.state_dict()
        if isinstance(policy, torch.nn.Module) or not isinstance(state, dict):
            return {None: state}
        return {key: each for key, each in state.items() if not _is_generator(each)}
    attributes = getattr(policy, "__dict__", {})
    found = {name: _state_of_attribute(value) for name, value in attributes.items()}
    return {name: state for name, state in found.items() if state is not None}


def _load(policy: Any, states: dict[Any, Any]) -> None:
    if None in states:
        policy.load_state_dict(states[None])
    elif _has_state_dicts(policy) and not isinstance(policy, StockPolicy):
        if states:
            policy.load_state_dict(policy.state_dict() | states)
    else:
        for name, state in states.items():
            setattr(policy, name, _loaded_attribute(getattr(policy, name, None), state))


def _state_of_attribute(value: Any) -> Any:
    """None for what is no weight."""
    if isinstance(value, torch.nn.Module | Connectors):
        return value.state_dict()
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        states = {key: _state_of_attribute(each) for key, each in items}
        return states if states and all(each is not None for each in states.values()) else None
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return value if is_numeric or isinstance(value, torch.Tensor | float | int | np.number) else None


def _loaded_attribute(present: Any, state: Any) -> Any:
    if isinstance(present, torch.nn.Module | Connectors):
        present.load_state_dict(state)
    elif isinstance(present, torch.Tensor):
        present.data = state.to(present.device)
    elif isinstance(present, list):
        present[:] = [
            _loaded_attribute(present[key] if key < len(present) else None, each) for key, each in state.items()
        ]
    elif isinstance(present, dict):
        present.update({key: _loaded_attribute(present.get(key), each) for key, each in state.items()})
    else:
        return state
    return present


def _has_state_dicts(policy: Any) -> bool:
    return hasattr(policy, "state_dict") and hasattr(policy, "load_state_dict")


def _is_generator(state: Any) -> bool:
    return isinstance(state, np.random.Generator) or (isinstance(state, dict) and "bit_generator" in state)


def _is_same(one: Packed, other: Packed | None) -> bool:
    return other is not None and one[0] == other[0] and trees.equal(one[1], other[1])
