"""Calls a policy on the envs that are ready, and holds each env's recurrent state."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline import trees
from pipeline.batch import Batch, to_arrays, to_tensors
from pipeline.envs.manager import Ready
from pipeline.errors import UsageError


class Actor:
    """One stream of decisions, such as a collector's or an evaluation's.

    A policy with memory has `initial_state(rows)`. It is then called with `state=`, and returns
    `next_state`; the state that each action started from is recorded as the column `state`.
    The state lives here and not in the policy, so that streams can't disturb each other.
    """

    def __init__(self, policy: Any, decide: Callable[..., Any], env_num: int) -> None:
        self._decide = decide
        initial = policy.initial_state(env_num) if hasattr(policy, "initial_state") else None
        self._initial = None if initial is None else trees.map_leaves(np.copy, to_arrays(initial))
        self._state = None if initial is None else trees.map_leaves(np.copy, self._initial)

    def __call__(self, obs: Any, ready: Ready, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if self._state is None:
            return _as_columns(self._decide(obs, **kwargs))
        restarted = ready.env_id[ready.first]
        trees.assign(self._state, restarted, trees.take(self._initial, restarted))
        state = to_tensors(trees.take(self._state, ready.env_id))
        output = _as_columns(self._decide(obs, state=state.clone(), **kwargs))
        if "next_state" not in output:
            raise UsageError("A policy that has initial_state must return `next_state` beside `action`.")
        trees.assign(self._state, ready.env_id, to_arrays(output.pop("next_state")))
        output["state"] = state
        return output


def _as_columns(output: Any) -> dict[str, Any]:
    if type(output) is not dict:
        output = dict(Batch.items(output) if isinstance(output, Batch) else _items(output))
    if "action" not in output:
        raise UsageError(f"The policy returned the columns {list(output)}. One of them must be named 'action'.")
    columns: dict[str, Any] = output
    return columns


def _items(output: Any) -> Any:
    return output.items() if hasattr(output, "items") else [("action", output)]
