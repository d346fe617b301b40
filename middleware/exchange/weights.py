"""What collectors and evaluators need of a policy, as a copy that no update can reach."""

import copy
from typing import Any

import numpy as np
import torch

from pipeline import UsageError
from pipeline.data import trees
from pipeline.policies.adapter import adapt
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
    return [{key: packed(state) for key, state in adapt(policy).acting_state().items()} for policy in policies]


def load_weights(policies: list[Any], weights: Weights, before: Weights | None = None) -> None:
    """Of a policy of your own, only what differs from `before` is loaded. What the learner leaves alone, such
    as the stream that it explores with or a state for each env, thus stays this node's."""
    if len(policies) != len(weights):
        raise UsageError(
            f"The learner sent the weights of {len(weights)} policies, but this node has {len(policies)}. "
            "Add the same middleware on every node, in place of `if task.has_role`."
        )
    for policy, own, earlier in zip(policies, weights, before or [{}] * len(weights), strict=True):
        is_whole = adapt(policy).loads_whole_acting_state
        changed = {key: state for key, state in own.items() if is_whole or not _is_same(state, earlier.get(key))}
        try:
            adapt(policy).load_acting_state({key: unpacked(state) for key, state in changed.items()})
        except RuntimeError as error:
            raise UsageError(
                f"The learner's weights don't fit this node's policy. Do its env's spaces differ?\n{error}"
            ) from None


def _is_same(one: Packed, other: Packed | None) -> bool:
    return other is not None and one[0] == other[0] and trees.equal(one[1], other[1])
