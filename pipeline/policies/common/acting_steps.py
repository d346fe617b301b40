"""The parts of acting that work on tensors, as functions that can be compiled. Each takes the policy first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Batch, to_dict
from pipeline.models.encoders import Features, NetworkInput, recurrent_encoder_of
from pipeline.models.noisy import noise
from pipeline.policies.common.hooks import Hooks

Inputs = Tensor | Batch | dict[str, Any]  # Observations that have passed the connectors.


def as_outputs(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def encoded(policy: Hooks, obs: Inputs, state: Tensor | None) -> tuple[NetworkInput, list[Tensor]]:
    """Return the network's input for single steps, and a list of the next RNN state, if there is one."""
    inputs = Batch(obs) if isinstance(obs, dict) else obs
    if state is None:
        return inputs, []
    features, after = recurrent_encoder_of(policy.model).step(inputs, state)
    return Features(features), [after]


@torch.no_grad()
def actor_outputs(
    policy: Hooks,
    obs: Inputs,
    state: Tensor | None,
    draws: Tensor | None,
    outputs_of: Callable[[NetworkInput], Tensor | Sequence[Tensor]] | None = None,
) -> list[Tensor]:
    """List the outputs, and then the next RNN state. Noisy layers get their noise from `draws`."""
    inputs, after = encoded(policy, obs, state)
    with noise(draws, *[policy.model] * (draws is not None)):
        outputs = as_outputs((outputs_of or policy.actor_outputs)(inputs))
    return [*(policy.distribution.shaped(outputs) if policy.records_distribution else outputs), *after]


@torch.no_grad()
def _next_state(policy: Hooks, obs: Inputs, state: Tensor) -> list[Tensor]:
    return encoded(policy, obs, state)[1]


@torch.no_grad()
def _state_value(policy: Hooks, obs: Inputs, state: Tensor | None, mask: Tensor | None) -> list[Tensor]:
    return [policy.state_value(encoded(policy, obs, state)[0], mask).reshape(-1)]


@torch.no_grad()
def _best_action(policy: Hooks, outputs: Sequence[Tensor], mask: Tensor | None) -> object:
    return _as_plain(policy.best_action(outputs, mask))


@torch.no_grad()
def _explore(policy: Hooks, outputs: Sequence[Tensor], mask: Tensor | None, kwargs: dict[str, Any]) -> object:
    return _as_plain(policy.explore(outputs, mask, **kwargs))


def _as_plain(chosen: object) -> object:
    return to_dict(chosen) if isinstance(chosen, Batch) else chosen


STEPS: dict[str, Callable[..., object]] = {
    "actor_outputs": actor_outputs,
    "next_state": _next_state,
    "state_value": _state_value,
    "best_action": _best_action,
    "explore": _explore,
}
