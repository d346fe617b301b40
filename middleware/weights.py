"""What collectors and evaluators need of a policy, as a copy that no update can reach."""

import copy
from typing import Any

import numpy as np
import torch

from pipeline.connectors import Connectors
from pipeline.policies.base import Policy
from pipeline.runs.encoding import decode, encode

Packed = tuple[Any, dict[str, np.ndarray]]


def packed(state: Any) -> Packed:
    """As arrays, which pickle many times faster than tensors."""
    found: dict[str, Any] = {}
    plain = encode(state, found)
    return plain, {
        name: np.array(each if type(each) is np.ndarray else each.numpy(force=True)) for name, each in found.items()
    }


def unpacked(state: Packed) -> Any:
    return decode(copy.deepcopy(state[0]), {name: torch.from_numpy(each) for name, each in state[1].items()})


def parts_of(policy: Any) -> list[Any]:
    """A stock policy's network and connectors; your own whole, if it has state dicts, or else its modules."""
    if isinstance(policy, Policy):
        return [policy.model, policy.connectors]
    if hasattr(policy, "state_dict") and hasattr(policy, "load_state_dict"):
        return [policy]
    return [each for each in getattr(policy, "__dict__", {}).values() if isinstance(each, torch.nn.Module | Connectors)]


def weights_of(policies: list[Any]) -> Packed:
    return packed([part.state_dict() for policy in policies for part in parts_of(policy)])


def load_weights(policies: list[Any], weights: Packed) -> None:
    for part, state in zip([part for policy in policies for part in parts_of(policy)], unpacked(weights), strict=True):
        part.load_state_dict(state)
