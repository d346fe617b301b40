"""The greedy choice in torch alone. Policies make it in NumPy, which is quicker but can't be traced."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from pipeline.connectors import FrameStack
from pipeline.connectors.stages.action_packing import PackedActions, choices_and_dimensions
from pipeline.data import trees
from pipeline.data.masks import MaskPlace, choice_sizes
from pipeline.data.spaces import Space, children, is_composite
from pipeline.data.trees import Tree
from pipeline.models.distributions import masked
from pipeline.models.encoders import Features, NetworkInput, recurrent_encoder_of
from pipeline.policies.base import Policy
from pipeline.policies.dqn import DQNPolicy
from pipeline.policies.sac import SACPolicy


def best_action(policy: Policy, inputs: NetworkInput, mask: Tensor | None) -> Tensor:
    """Choose each row's best action, in the model's action space."""
    space = policy.connectors.action_space
    choices, dimensions = choices_and_dimensions(space)
    outputs = (
        [policy._expected(policy.model(inputs))] if isinstance(policy, DQNPolicy) else policy._actor_outputs(inputs)
    )
    if not choices:
        return outputs[0].tanh() if isinstance(policy, SACPolicy) else outputs[0]
    scores: Tensor = masked(outputs[0], mask)
    if not isinstance(space, PackedActions):
        return scores.argmax(1)
    indices = [part.argmax(1, keepdim=True).float() for part in scores.split(choices, dim=1)]
    return torch.cat([*indices, outputs[1]] if dimensions else indices, dim=1)


def rnn_step(policy: Policy, inputs: NetworkInput, state: Tensor) -> tuple[Features, Tensor]:
    """Do what `RecurrentEncoder.step` does with the cell written out, so that the graph needs no RNN operator."""
    recurrent = recurrent_encoder_of(policy.model)
    rnn: Any = recurrent.rnn  # Torch does not declare its weights' names.
    encoded = recurrent.encoder(inputs)
    hidden = state[:, : rnn.hidden_size]
    of_input = nn.functional.linear(recurrent.embedding(encoded), rnn.weight_ih_l0, rnn.bias_ih_l0)
    of_hidden = nn.functional.linear(hidden, rnn.weight_hh_l0, rnn.bias_hh_l0)
    if isinstance(rnn, nn.GRU):
        reset, keep, _ = (of_input + of_hidden).sigmoid().chunk(3, dim=1)
        new = (of_input.chunk(3, dim=1)[2] + reset * of_hidden.chunk(3, dim=1)[2]).tanh()
        state = hidden = new + keep * (hidden - new)
    else:
        write, keep, new, read = (of_input + of_hidden).chunk(4, dim=1)
        cell = keep.sigmoid() * state[:, rnn.hidden_size :] + write.sigmoid() * new.tanh()
        hidden = read.sigmoid() * cell.tanh()
        state = torch.cat([hidden, cell], dim=1)
    return Features(torch.cat([encoded, hidden], dim=1)), state


def mask_in(policy: Policy, recorded: Tree, rows: int) -> Tensor | None:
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
