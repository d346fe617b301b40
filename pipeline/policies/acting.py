"""Calls a policy on the envs that are ready, and holds each env's recurrent state."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from pipeline.data import trees
from pipeline.data.batch import map_tensors, to_arrays, to_tensors
from pipeline.data.masks import flat_mask
from pipeline.data.trees import Columns, Tree
from pipeline.envs.infos import some_has
from pipeline.envs.manager import Ready
from pipeline.kernel.errors import UsageError
from pipeline.system.profiling import counts_as


class PolicyRunner:
    """One stream of decisions by `policy.collect` or `policy.greedy`, as arrays.

    A policy with memory has `initial_state(rows)`. It is then called with `state=`, and returns
    `next_state`; the state that each action started from is recorded as the column `state`.
    The state lives here and not in the policy, so that streams can't disturb each other.
    Given the `env`, a stock policy is passed the action masks in its infos, which are recorded too.
    """

    def __init__(self, policy: Any, method: str, env_num: int, env: Any = None) -> None:
        self._policy, self._method, self._env = policy, method, env
        self._mask_key = None if env is None else info_mask_key(policy)
        self._has_masks, self._should_look = False, bool(self._mask_key)
        self._on_arrays = getattr(policy, "on_arrays", None)
        self._device = getattr(policy, "device", "cpu")
        initial = policy.initial_state(env_num) if hasattr(policy, "initial_state") else None
        self._initial = None if initial is None else trees.map_leaves(np.copy, to_arrays(initial))
        self._state = None if initial is None else trees.map_leaves(np.copy, self._initial)
        self._decide: Callable[..., Columns] = self._through_tensors
        self.refresh()

    def refresh(self) -> None:
        """Ask a stock policy for its quickest route, which holds until its network is changed."""
        if self._on_arrays is not None:
            route = self._on_arrays(self._method, True) if self._has_masks else self._on_arrays(self._method)
            self._decide = route or self._through_tensors

    @counts_as("inference")
    def act(self, ready: Ready, kwargs: Mapping[str, Any]) -> Columns:
        is_due = self._should_look or (self._mask_key and some_has(self._env.latest_infos, self._mask_key))
        if is_due and (mask := self._info_masks(ready)) is not None:
            return self._act(ready, {**kwargs, "mask": mask}) | {"action_mask": mask}
        return self._decide(ready.obs, **kwargs) if self._state is None else self._act(ready, kwargs)

    def state_for(self, ready: Ready) -> Tree:
        """The state that these envs would act from."""
        if self._state is None:
            return None
        state = trees.take(self._state, ready.env_id)
        trees.assign(state, ready.first, trees.take(self._initial, ready.env_id[ready.first]))
        return state

    def _info_masks(self, ready: Ready) -> np.ndarray | None:
        found = self._env.ready_info(self._mask_key)
        if not self._has_masks:
            if all(each is None for each in found):
                self._should_look = False  # Until a step's info has one.
                return None
            self._has_masks = self._should_look = True
            self.refresh()
        return np.array([flat_mask(self._env.action_space, each) for each in found])

    def _act(self, ready: Ready, kwargs: Mapping[str, Any]) -> Columns:
        if (state := self.state_for(ready)) is None:
            return self._decide(ready.obs, **kwargs)
        output = self._decide(ready.obs, state=state, **kwargs)
        if "next_state" not in output:
            raise UsageError("A policy that has initial_state must return `next_state` beside `action`.")
        trees.assign(self._state, ready.env_id, output.pop("next_state"))
        output["state"] = state
        return output

    def state_dict(self) -> Tree:
        return self._state

    def load_state_dict(self, state: Tree) -> None:
        self._state = None if state is None else trees.map_leaves(np.copy, state)

    def _through_tensors(self, obs: Tree, **kwargs: Any) -> Columns:
        if self._state is not None:
            kwargs["state"] = self._on_device(kwargs["state"])
        with torch.no_grad():
            output = to_arrays(getattr(self._policy, self._method)(self._on_device(obs), **kwargs))
        columns: Columns = output if type(output) is dict else {"action": output}
        if "action" not in columns:
            raise UsageError(f"The policy returned the columns {list(columns)}. One of them must be named 'action'.")
        return columns

    def _on_device(self, tree: Tree) -> Any:
        """A copy, so that a network that works in place can't change what is recorded."""
        return map_tensors(lambda leaf: leaf.to(self._device), to_tensors(trees.map_leaves(np.copy, tree)))


class PolicyFactory:
    """Stands in for a policy that is built on first use, where it runs."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.get = cache(lambda: build())

    @classmethod
    def around(cls, policy: Any) -> Any:
        """One of these for a class or a function, and a policy itself as it is."""
        is_policy = isinstance(policy, torch.nn.Module) or (hasattr(policy, "collect") and not isinstance(policy, type))
        return cls(policy) if callable(policy) and not is_policy else policy


def info_mask_key(policy: Any) -> str | None:
    masks = getattr(policy, "masks", None)
    return getattr(masks, "info_key", None)


def resolve_policy(policy: Any) -> Any:
    return policy.get() if isinstance(policy, PolicyFactory) else policy


def require_methods(policy: Any, *names: str) -> None:
    for name in () if isinstance(policy, PolicyFactory) else names:
        if not callable(getattr(policy, name, None)):
            raise UsageError(
                f"{type(policy).__name__} has no {name}() method. A policy needs collect(obs, **kwargs), "
                "reset(env_ids) and learn(batch); gae_estimator also needs value(obs), and CkptSaver state_dict()."
            )
