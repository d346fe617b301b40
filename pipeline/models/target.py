"""Target networks."""

import copy

import torch
from torch import nn


def make_target(online: nn.Module) -> nn.Module:
    """A frozen copy. It stays in eval mode, so that dropout and batch statistics leave targets alone."""
    return copy.deepcopy(online).requires_grad_(False).eval()


@torch.no_grad()
def sync_target(target: nn.Module, online: nn.Module, tau: float = 1.0) -> None:
    """Move the target's weights a share `tau` of the way. Buffers are running statistics already, and are copied."""
    for behind, ahead in zip(target.parameters(), online.parameters(), strict=True):
        if tau == 1.0:
            behind.copy_(ahead)
        else:
            behind.lerp_(ahead, tau)
    for stale, current in zip(target.buffers(), online.buffers(), strict=True):
        stale.copy_(current)
