"""Makes a policy that a user wrote implement `PolicyProtocol`."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pipeline.config.validated import Config
from pipeline.connectors import Connectors
from pipeline.connectors.policy_pipelines import PIPELINE_NAMES
from pipeline.data.batch import Batch
from pipeline.data.spaces import Space, to_plain
from pipeline.data.trees import Tree
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.policies.common.attributes import Attributes
from pipeline.policies.common.init_from import state_to_start_from
from pipeline.policies.configured import ConfiguredPolicy
from pipeline.policies.masks import Masks
from pipeline.policies.protocol import (
    ActingMethod,
    ActingState,
    ArrayActor,
    LearnerGroup,
    Metrics,
    Observations,
    PolicyDescription,
    PolicyProtocol,
    TransitionHook,
)

_BUILT_FROM = "_rlpipe_built_from"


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


@dataclass
class _BuiltFrom:
    """What `make_policy` has built an object from, which lets it be saved and rebuilt."""

    cfg: Config
    observation_space: Space
    action_space: Space
    attributes: Attributes


def note_built_from(policy: object, cfg: Config, observation_space: Space, action_space: Space) -> None:
    """Record on a new object of a three-method class what it was built from, and apply the config's `init_from`."""
    if not hasattr(policy, "__dict__"):
        raise ConfigError(f"policy.type: {cfg.policy.type} has __slots__, so its state can't be found. Remove them.")
    vars(policy)[_BUILT_FROM] = _BuiltFrom(cfg, observation_space, action_space, Attributes(policy, [_BUILT_FROM]))
    adapter = PolicyAdapter(policy)
    if adapter.connectors is None and any(cfg.policy.connectors[name] for name in PIPELINE_NAMES):
        raise ConfigError(
            f"policy.connectors: {cfg.policy.type} has no `connectors`, so it would ignore these stages. "
            "Derive it from pipeline.policies.Policy, or use env.wrappers."
        )
    if cfg.get("init_from") and (weights := state_to_start_from(cfg, adapter.is_saved_by_attributes)) is not None:
        adapter.load_state_dict(weights)


def resolve_policy(policy: object) -> object:
    """Build the policy of a `PolicyFactory`, and return anything else as it is."""
    return policy.get() if isinstance(policy, PolicyFactory) else policy


def require_methods(policy: object, *names: str) -> None:
    """Refuse a policy that lacks one of these methods, for which `adapt` has no default."""
    for name in () if isinstance(policy, PolicyFactory) else names:
        if not callable(getattr(policy, name, None)) and not (name == "state_dict" and hasattr(policy, _BUILT_FROM)):
            raise UsageError(
                f"{type(policy).__name__} has no {name}() method. A policy needs collect(obs, **kwargs), "
                "reset(env_ids) and learn(batch); gae_estimator also needs value(obs), and CkptSaver state_dict()."
            )


def adapt(policy: object) -> PolicyProtocol:
    """Return a `Policy` or a team as it is, and any other object inside a `PolicyAdapter`. A factory is built first."""
    policy = resolve_policy(policy)
    return (
        cast(PolicyProtocol, policy) if isinstance(policy, ConfiguredPolicy | PolicyAdapter) else PolicyAdapter(policy)
    )


class PolicyAdapter:
    """Forwards to an object's own members, and supplies a default for each optional one that it lacks."""

    updates = None
    state_may_be_infinite = True
    can_share_updates = False

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._built_from: _BuiltFrom | None = getattr(policy, "__dict__", {}).get(_BUILT_FROM)
        # A module's own state dict would leave out its optimizers and counters.
        saves_itself = getattr(type(policy), "state_dict", torch.nn.Module.state_dict) is not torch.nn.Module.state_dict
        self.is_saved_by_attributes = self._built_from is not None and not saves_itself

    @property
    def cfg(self) -> Config | None:
        return None if self._built_from is None else self._built_from.cfg

    @property
    def observation_space(self) -> Space:
        return cast(_BuiltFrom, self._built_from).observation_space

    @property
    def action_space(self) -> Space:
        return cast(_BuiltFrom, self._built_from).action_space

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
        return isinstance(self._policy, torch.nn.Module) and not self.is_saved_by_attributes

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
        if not hasattr(self._policy, "value"):
            raise UsageError(f"{type(self._policy).__name__} has no value(obs) method, so it gives no values.")
        return self._policy.value(obs) if state is None else self._policy.value(obs, state)

    def set_step(self, env_step: int) -> None:
        if (set_step := getattr(self._policy, "set_step", None)) is not None:
            set_step(env_step)

    def learn(self, batch: Any) -> Metrics | list[Metrics] | None:
        return self._policy.learn(batch)  # type: ignore[no-any-return]

    def checkpoint_description(self) -> PolicyDescription | None:
        if self._built_from is None:
            return None
        return PolicyDescription(
            observation_space=to_plain(self.observation_space),
            action_space=to_plain(self.action_space),
            network_was_passed=False,
            was_customized=False,
            connectors=None,
        )

    def checkpointed_objects(self) -> list[object]:
        return [self._policy] if self.connectors is None else [self._policy, self.connectors]

    def state_dict(self) -> Any:
        return self._attributes.state_of(self._policy) if self.is_saved_by_attributes else self._policy.state_dict()

    def load_state_dict(self, state: Any) -> None:
        if self.is_saved_by_attributes:
            self._attributes.load_into(self._policy, state, is_whole=True)
        elif hasattr(self._policy, "load_state_dict"):
            self._policy.load_state_dict(state)
        else:
            raise UsageError(
                f"{type(self._policy).__name__} has no load_state_dict(state), so its saved state can't be put back."
            )

    def share_updates(self, group: LearnerGroup) -> None:
        raise UsageError("--learners: only a subclass of Policy can split its updates. Launch with one learner.")

    def acting_state(self) -> ActingState:
        """Return the weights by name, or under None if they load only as a whole. Random generators are left out."""
        if not self._has_state_dicts:
            return dict(self._attributes.state_of(self._policy, for_acting=True).items())
        state = self._policy.state_dict()
        if isinstance(self._policy, torch.nn.Module) or not isinstance(state, dict):
            return {None: state}
        return {key: each for key, each in state.items() if not _is_generator(each)}

    def load_acting_state(self, state: ActingState) -> None:
        if not self._has_state_dicts:
            self._attributes.load_into(self._policy, {str(name): each for name, each in state.items()})
        elif state:
            self._policy.load_state_dict(state[None] if None in state else self._policy.state_dict() | state)

    @property
    def _attributes(self) -> Attributes:
        return Attributes(None) if self._built_from is None else self._built_from.attributes

    @property
    def _has_state_dicts(self) -> bool:
        has_both = hasattr(self._policy, "state_dict") and hasattr(self._policy, "load_state_dict")
        return has_both and not self.is_saved_by_attributes

    @cached_property
    def _has_greedy(self) -> bool:
        return hasattr(self._policy, "greedy")

    @cached_property
    def _without_exploration(self) -> dict[str, float]:
        return {"eps": 0.0} if "eps" in inspect.signature(self._policy.collect).parameters else {}


def _is_generator(state: object) -> bool:
    return isinstance(state, np.random.Generator) or (isinstance(state, dict) and "bit_generator" in state)
