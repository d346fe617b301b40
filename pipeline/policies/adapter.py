"""Makes a policy that a user wrote implement `PolicyProtocol`."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, cast

import torch
from torch import Tensor

from pipeline.connectors import Connectors
from pipeline.data.batch import Batch
from pipeline.data.trees import Tree
from pipeline.kernel.errors import UsageError
from pipeline.policies.common.acting_state import acting_state_of, load_acting_state_into
from pipeline.policies.masks import Masks
from pipeline.policies.protocol import (
    ActingMethod,
    ActingState,
    ArrayActor,
    LearnerGroup,
    Metrics,
    Observations,
    PolicyProtocol,
    TransitionHook,
)
from pipeline.policies.stock import StockPolicy


class PolicyFactory:
    """Takes the place of a policy that is built on first use, on the node that needs it."""

    def __init__(self, build: Callable[[], object]) -> None:
        self.get = cache(lambda: build())

    @classmethod
    def around(cls, policy: object) -> object:
        """Wrap a class or a function that builds a policy, and return a policy itself as it is."""
        is_policy = isinstance(policy, torch.nn.Module) or (hasattr(policy, "collect") and not isinstance(policy, type))
        return cls(policy) if callable(policy) and not is_policy else policy


class StandIn:
    """The base of rlpipe's own objects that act in a policy's place, and have no weights for other nodes."""


def resolve_policy(policy: object) -> object:
    """Build the policy of a `PolicyFactory`, and return anything else as it is."""
    return policy.get() if isinstance(policy, PolicyFactory) else policy


def require_methods(policy: object, *names: str) -> None:
    """Refuse a policy that lacks one of these methods, for which `adapt` has no default."""
    for name in () if isinstance(policy, PolicyFactory) else names:
        if not callable(getattr(policy, name, None)):
            raise UsageError(
                f"{type(policy).__name__} has no {name}() method. A policy needs collect(obs, **kwargs), "
                "reset(env_ids) and learn(batch); gae_estimator also needs value(obs), and CkptSaver state_dict()."
            )


def adapt(policy: object) -> PolicyProtocol:
    """Return a built-in policy as it is, and any other object inside a `PolicyAdapter`. A factory is built first."""
    policy = resolve_policy(policy)
    return cast(PolicyProtocol, policy) if isinstance(policy, StockPolicy | PolicyAdapter) else PolicyAdapter(policy)


class PolicyAdapter:
    """Forwards to an object's own members, and supplies a default for each optional one that it lacks."""

    cfg = None
    updates = None
    state_may_be_infinite = True
    can_share_updates = False

    def __init__(self, policy: Any) -> None:
        self._policy = policy

    @property
    def device(self) -> torch.device | str:
        return getattr(self._policy, "device", "cpu")

    @property
    def connectors(self) -> Connectors | None:
        connectors = getattr(self._policy, "connectors", None)
        return connectors if isinstance(connectors, Connectors) else None

    @property
    def masks(self) -> Masks | None:
        masks = getattr(self._policy, "masks", None)
        return masks if isinstance(masks, Masks) else None

    @property
    def has_memory(self) -> bool:
        return bool(getattr(self._policy, "has_memory", False))

    @property
    def loads_whole_acting_state(self) -> bool:
        return isinstance(self._policy, torch.nn.Module)

    def collect(self, obs: Observations, **kwargs: Any) -> Batch | Mapping[str, object]:
        return self._policy.collect(obs, **kwargs)  # type: ignore[no-any-return]

    def greedy(self, obs: Observations, *args: Any, **kwargs: Any) -> Batch | Mapping[str, object]:
        if self._has_greedy:
            return self._policy.greedy(obs, *args, **kwargs)  # type: ignore[no-any-return]
        return self.collect(obs, **self._without_exploration, **kwargs)

    def on_arrays(self, method: ActingMethod, with_masks: bool = False) -> ArrayActor | None:
        route = getattr(self._policy, "on_arrays", None)
        return None if route is None else route(method, with_masks)

    def initial_state(self, rows: int) -> Tensor | Tree | None:
        return self._policy.initial_state(rows) if hasattr(self._policy, "initial_state") else None

    def next_state(self, obs: Observations, state: Tensor) -> Tensor:
        return self._policy.next_state(obs, state)  # type: ignore[no-any-return]

    def reset(self, env_ids: Sequence[int]) -> None:
        self._policy.reset(env_ids)

    def transition_hook(self) -> TransitionHook | None:
        return getattr(self._policy, "process_transition", None)

    def evaluation_copy(self) -> PolicyProtocol | None:
        """Copy the policy, since it may have a random stream or a state for each env that training relies on."""
        try:
            return PolicyAdapter(copy.deepcopy(self._policy))
        except Exception as error:
            if self._has_greedy:
                return None
            raise UsageError(
                f"{type(self._policy).__name__} has no greedy(obs) method and can't be copied for evaluation "
                f"({error}). Add greedy(obs), which returns the best `action` for each row."
            ) from error

    def value(self, obs: Observations, state: Tensor | None = None) -> Tensor | Tree:
        return self._policy.value(obs) if state is None else self._policy.value(obs, state)

    def set_step(self, env_step: int) -> None:
        if (set_step := getattr(self._policy, "set_step", None)) is not None:
            set_step(env_step)

    def learn(self, batch: Any) -> Metrics | list[Metrics] | None:
        return self._policy.learn(batch)  # type: ignore[no-any-return]

    def checkpoint_description(self) -> None:
        return None

    def checkpointed_objects(self) -> list[object]:
        return [self._policy] if self.connectors is None else [self._policy, self.connectors]

    def state_dict(self) -> Any:
        return self._policy.state_dict()

    def share_updates(self, group: LearnerGroup) -> None:
        raise UsageError("--learners: only the stock policies can split their updates. Launch with one learner.")

    def acting_state(self) -> ActingState:
        return acting_state_of(self._policy)

    def load_acting_state(self, state: ActingState) -> None:
        load_acting_state_into(self._policy, state)

    @cached_property
    def _has_greedy(self) -> bool:
        return hasattr(self._policy, "greedy")

    @cached_property
    def _without_exploration(self) -> dict[str, float]:
        return {"eps": 0.0} if "eps" in inspect.signature(self._policy.collect).parameters else {}
