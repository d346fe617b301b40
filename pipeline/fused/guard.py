"""Notices when a policy is no longer what the fused path was built for."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_training_flags = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class NetworkSnapshot:
    """Records a network's layers, parameter addresses and hooks. `matches` runs in every iteration, and is quick."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        modules = list(network.modules())
        # Torch edits these dicts in place, so holding them is enough to see later changes.
        self._hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        self._hooks += [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        self._tables = [table for module in modules for table in (module._modules, module._parameters) if table]
        self._contents = [dict(table) for table in self._tables]
        self._attributes = list(map(vars, modules))
        self._attribute_count = sum(map(len, self._attributes))
        self._parameters = list(network.parameters())
        self._addresses = list(map(Tensor.data_ptr, self._parameters))
        self._plain_flags = [(True, None, None)] * len(self._parameters)

    def matches(self, network: nn.Module) -> bool:
        try:
            return (
                network is self._network
                and not any(self._hooks)
                # A module that gained an attribute may have gained a `forward`.
                and sum(map(len, self._attributes)) == self._attribute_count
                and self._tables == self._contents
                and list(map(Tensor.data_ptr, self._parameters)) == self._addresses
            )
        except RuntimeError:  # `==` passes over what is identical, and fails on a parameter that was replaced.
            return False

    def trains_plainly(self) -> bool:
        """Check that no parameter is frozen or has a hook on its gradient."""
        return list(map(_training_flags, self._parameters)) == self._plain_flags


class Guard:
    """Base of the fused algorithms. Its methods say whether the policy may take the fused path now.

    `optimizers` and `targets` name attributes of the policy.
    The policy is untyped here, because this package must not import `pipeline.policies`.
    Initialise it once the targets' parameters are where they will stay.
    """

    def __init__(self, policy: Any, optimizers: Sequence[str], targets: Sequence[str] = ()) -> None:
        self._snapshot = NetworkSnapshot(policy.model)
        self._targets = [(name, NetworkSnapshot(getattr(policy, name))) for name in targets]
        self._optimizers_of = attrgetter(*optimizers)
        self._optimizers = self._optimizers_of(policy)

    def can_act(self, policy: Any) -> bool:
        return self._snapshot.matches(policy.model)

    def can_learn(self, policy: Any) -> bool:
        for name, target in self._targets:
            if not target.matches(getattr(policy, name)):
                return False
        return (
            self._optimizers_of(policy) == self._optimizers
            and self._snapshot.matches(policy.model)
            and self._snapshot.trains_plainly()
        )


def per_row(rows: int, columns: Sequence[np.ndarray], dtypes: Sequence[Any]) -> list[np.ndarray]:
    """Cast columns of one number a row for the kernels, and check their lengths, since kernels check no bounds."""
    for column in columns:
        if column.shape != (rows,):
            raise ValueError(f"The batch has {rows} rows, but a column of one number a row has shape {column.shape}.")
    return list(map(np.asarray, columns, dtypes))
