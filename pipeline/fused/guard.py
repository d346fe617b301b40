"""Notices when a policy is no longer what the fused path was built for."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_requires_grad = attrgetter("requires_grad")
_gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class NetworkSnapshot:
    """A network's layers, memory and hooks. Checked before every use, so it is built to be quick."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        modules = list(network.modules())
        # Torch edits these dicts in place, so holding them is enough to see later changes.
        self._hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        self._hooks += [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        self._attributes = [vars(module) for module in modules]
        self._tables: list[Any] = [
            table.values() for module in modules for table in (module._modules, module._parameters) if table
        ]
        self._members = list(chain.from_iterable(self._tables))
        self._parameters = list(network.parameters())
        self._addresses = list(map(Tensor.data_ptr, self._parameters))
        self._sizes = list(map(len, self._tables + self._attributes))

    def matches(self, network: nn.Module) -> bool:
        return (
            network is self._network
            and not any(self._hooks)
            # An instance that gained an attribute may have gained a `forward`.
            and list(map(len, self._tables + self._attributes)) == self._sizes
            and all(map(is_, chain.from_iterable(self._tables), self._members))
            and list(map(Tensor.data_ptr, self._parameters)) == self._addresses
        )

    def trains_plainly(self) -> bool:
        """No parameter is frozen, and none has a hook on its gradient."""
        return all(map(_requires_grad, self._parameters)) and not any(
            chain.from_iterable(map(_gradient_hooks, self._parameters))
        )


class Guard:
    """Base of the fused algorithms. Its methods say whether the policy may take the fused path now."""

    def __init__(self, model: nn.Module, optimizer: object, loss: Callable[..., Any]) -> None:
        self._snapshot = NetworkSnapshot(model)
        self._optimizer = optimizer
        self._loss = loss

    def can_act(self, policy: Any) -> bool:
        return self._snapshot.matches(policy.model)

    def can_learn(self, policy: Any) -> bool:
        return (
            policy.optimizer is self._optimizer
            and getattr(policy.loss, "__func__", None) is self._loss
            and self._snapshot.matches(policy.model)
            and self._snapshot.trains_plainly()
        )


def check_columns(rows: int, columns: Sequence[Any]) -> None:
    """The kernels check no bounds, so a column of another length must not reach them."""
    for column in columns:
        if column.shape != (rows,):
            raise ValueError(
                f"The batch has {rows} rows, but a column that takes a number a row has shape {column.shape}."
            )
