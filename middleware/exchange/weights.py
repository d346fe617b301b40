"""What collectors and evaluators need of a policy, as a copy that no update can reach."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from pipeline import UsageError
from pipeline.data import trees
from pipeline.policies.adapter import adapt
from pipeline.runs.checkpoints.encoding import decode, encode

# Self-play stores these in its checkpoints, so they must stay plain tuples, lists and dicts.
PackedTensor = np.ndarray | dict[str, np.ndarray]  # For a dtype that NumPy lacks: its name, and the bits as integers.
PackedState = tuple[Any, dict[str, PackedTensor]]  # A state's structure, and its arrays by name.
Weights = list[dict[Hashable, PackedState]]  # For each policy, the entries of its acting state.


def packed(state: Any) -> PackedState:
    """Copy a state, with its tensors as arrays, which pickle many times faster than tensors."""
    found: dict[str, Any] = {}
    plain = encode(state, found)
    return plain, {name: _packed_tensor(each) for name, each in found.items()}


def _packed_tensor(value: np.ndarray | torch.Tensor) -> PackedTensor:
    if isinstance(value, np.ndarray):
        return np.array(value)
    try:
        return np.array(value.numpy(force=True))
    except TypeError:  # It is in bfloat16 or float8.
        bits = value.detach().view(getattr(torch, f"int{8 * value.itemsize}"))
        return {str(value.dtype).removeprefix("torch."): np.array(bits.numpy(force=True))}


def _unpacked_tensor(value: PackedTensor) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    ((dtype, bits),) = value.items()
    return torch.tensor(bits).view(getattr(torch, dtype))


def unpacked(state: PackedState) -> Any:
    structure, arrays = state
    return decode(copy.deepcopy(structure), {name: _unpacked_tensor(each) for name, each in arrays.items()})


def weights_of(policies: Sequence[object]) -> Weights:
    return [{key: packed(state) for key, state in adapt(policy).acting_state().items()} for policy in policies]


def load_weights(policies: Sequence[object], weights: Weights, before: Weights | None = None) -> None:
    """Load each policy's weights. Of a user's own policy, only the entries that differ from `before` are loaded.

    What the learner leaves alone, such as a random stream for exploring or a state for each env, so stays this node's.
    """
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


def _is_same(one: PackedState, other: PackedState | None) -> bool:
    return other is not None and one[0] == other[0] and trees.equal(one[1], other[1])
