"""Helpers for the algorithms whose network has an `actor` and a `critic` of Q values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.kernel.errors import ConfigError
from pipeline.models.encoders import NetworkInput
from pipeline.policies.common.checks import expect_shape, expect_tuple


def stacked(q_values: Sequence[Tensor]) -> Tensor:
    """Stack the critics' Q values as [critics, rows]."""
    return torch.stack([q.reshape(-1) for q in q_values])


def parameters_of(model: nn.Module, *names: str) -> list[list[Tensor]]:
    """List the parameters of each of these submodules. A shared parameter goes to the first submodule that has it."""
    taken: set[Tensor] = set()
    groups: list[list[Tensor]] = []
    for name in names:
        groups.append([parameter for parameter in model.get_submodule(name).parameters() if parameter not in taken])
        taken.update(groups[-1])
    if orphans := [name for name, parameter in model.named_parameters() if parameter not in taken]:
        homes = " or ".join(f".{name}" for name in sorted(names))
        raise ConfigError(f"policy.model: {orphans[0]} would never be trained. Move it into {homes}.")
    return groups


def check_q_values(q_values: object, *shapes: tuple[int, ...]) -> None:
    if not isinstance(q_values, tuple | list):
        raise TypeError("the critic did not return a tuple, such as (q1, q2)")
    for q in q_values:
        expect_shape("a Q value", q, *shapes)


def check_gaussian_pair(model: Any, obs: NetworkInput, rows: int, dimensions: int) -> None:
    """Check that `model.actor` gives a mean and a log std, and that `model.critic` values such actions."""
    outputs = model.actor(obs)
    expect_tuple(outputs, "mean", "log_std")
    expect_shape("mean", outputs[0], (rows, dimensions))
    expect_shape("log_std", outputs[1], outputs[0].shape, (dimensions,))
    check_q_values(model.critic(obs, torch.tanh(outputs[0])), (rows,), (rows, 1))
