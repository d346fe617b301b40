"""Finds the weights of an object that a user wrote: in its state dict, or else among its attributes."""

from typing import Any

import numpy as np
import torch

from pipeline.connectors import Connectors


def acting_state_of(owner: Any) -> dict[Any, Any]:
    """Return the weights by name, or under None if they load only as a whole. Random generators are left out."""
    if _has_state_dicts(owner):
        state = owner.state_dict()
        if isinstance(owner, torch.nn.Module) or not isinstance(state, dict):
            return {None: state}
        return {key: each for key, each in state.items() if not _is_generator(each)}
    found = {name: _state_of_attribute(value) for name, value in getattr(owner, "__dict__", {}).items()}
    return {name: state for name, state in found.items() if state is not None}


def load_acting_state_into(owner: Any, states: dict[Any, Any]) -> None:
    """Load some or all of the entries that `acting_state_of` has returned."""
    if None in states:
        owner.load_state_dict(states[None])
    elif _has_state_dicts(owner):
        if states:
            owner.load_state_dict(owner.state_dict() | states)
    else:
        for name, state in states.items():
            setattr(owner, name, _loaded_attribute(getattr(owner, name, None), state))


def _state_of_attribute(value: object) -> Any:
    """Return an attribute's weights, or None if it holds something else."""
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


def _has_state_dicts(owner: object) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def _is_generator(state: object) -> bool:
    return isinstance(state, np.random.Generator) or (isinstance(state, dict) and "bit_generator" in state)
