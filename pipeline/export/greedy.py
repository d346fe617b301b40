"""The greedy choice and the action mask in torch alone, so that they can be traced."""

import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.connectors import FrameStack
from pipeline.data import trees
from pipeline.data.masks import MaskPlace, choice_sizes
from pipeline.data.spaces import Space, children, is_composite
from pipeline.data.trees import Tree
from pipeline.export.three_methods import ThreeMethodPolicy
from pipeline.models.encoders import Features, NetworkInput, recurrent_encoder_of
from pipeline.policies.base import Policy
from pipeline.policies.common.acting_steps import as_outputs


def best_action(
    policy: Policy | ThreeMethodPolicy, inputs: NetworkInput, mask: Tensor | None, state: Tensor | None
) -> tuple[Tree, Tree]:
    """Return each row's best action in the model's action space, and the next RNN state if there is one."""
    if isinstance(policy, ThreeMethodPolicy):
        return policy.greedy(inputs, mask, state)
    if state is not None:
        features, state = recurrent_encoder_of(policy.model).traceable_step(inputs, state)
        inputs = Features(features)
    return policy.best_action(as_outputs(policy.actor_outputs(inputs)), mask), state


def mask_in(policy: Policy | ThreeMethodPolicy, recorded: Tree, rows: int) -> Tensor | None:
    """Return the flat mask in these observations, if they have one."""
    if not policy.masks.is_in_obs:
        return None
    place = MaskPlace(policy.cfg.policy.action_mask, policy.connectors.recorded_space, policy.action_space)
    newest = (slice(None), *(-1 for stage in policy.connectors.at_collection if isinstance(stage, FrameStack)))
    return _flat(policy.action_space, trees.map_leaves(lambda leaf: leaf[newest], place.read(recorded)), rows)


def _flat(space: Space, mask: Tree, rows: int) -> Tensor:
    sizes = choice_sizes(space)
    if mask is None:
        return torch.ones(rows, sum(sizes), dtype=torch.bool)
    if type(mask) is not dict:
        return torch.reshape(mask.bool(), (-1, sum(sizes)))
    parts = children(space) if is_composite(space) else enumerate(map(spaces.Discrete, sizes))
    return torch.cat([_flat(part, mask.get(str(key)), rows) for key, part in parts if choice_sizes(part)], dim=1)
