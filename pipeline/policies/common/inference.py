"""Acts with a policy's hooks: from the env's observations, through the connectors and the RNN, to the env's actions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pipeline.config.validated import Config, is_eps_greedy
from pipeline.data.batch import Batch, to_arrays, to_device
from pipeline.data.spaces import example_rows
from pipeline.data.trees import Columns, Tree, row_count
from pipeline.models.encoders import NetworkInput
from pipeline.models.noisy import noise_size
from pipeline.policies.common import checks
from pipeline.policies.common.acting_steps import STEPS, actor_outputs, as_outputs, encoded
from pipeline.policies.common.hooks import Hooks
from pipeline.policies.common.precision import at_precision
from pipeline.policies.common.torch_settings import are_usual, with_usual_settings
from pipeline.policies.protocol import ActingMethod, ArrayActor

Method = TypeVar("Method", bound=Callable[..., object])
RNNState = Tensor | np.ndarray  # [rows, state size]
_DUMMY_ROWS = 5
_FEW_ROWS, _MOST_AGENTS = 64, 8
_OF_ROLLOUTS = ("state_value", "next_state")


def takes_arrays(method: Method) -> Method:
    """Mark an `explore` that works on NumPy arrays, or a `best_action` that works on both arrays and tensors.

    With a small network, that makes a step several times as quick.
    """
    method.takes_arrays = True  # type: ignore[attr-defined]
    return method


class Inference:
    """The acting half of a policy. It is given the policy at each call, so that copies of that stay apart."""

    compiled_outputs: Callable[[NetworkInput], Tensor | Sequence[Tensor]] | None = None
    _noise_size: int | None = None

    def __init__(self, cfg: Config, is_in_bfloat16: bool) -> None:
        self._is_in_bfloat16 = is_in_bfloat16
        per_agent = cfg.env.num_envs, cfg.policy.collect.get("n_sample")
        self._usual_rows = {rows * agents for rows in per_agent if rows for agents in range(1, _MOST_AGENTS + 1)}

    def check(self, policy: Hooks) -> None:
        """Refuse connectors, a network or hooks that fail on a dummy batch."""
        connectors, obs = policy.connectors, example_rows(policy.connectors.recorded_space, _DUMMY_ROWS)
        connected = _on_device(connectors.env_to_model.column("obs", obs), policy.device)
        checks.check_connected(connected, connectors.observation_space, _DUMMY_ROWS)
        checks.check_explore(policy.explore, is_eps_greedy(policy.cfg))
        with checks.trying_network(policy.model, checks.signature_to_keep(policy)):
            state = _on_device(policy.initial_state(_DUMMY_ROWS) if policy.has_memory else None, policy.device)
            policy.check_model(inputs := encoded(policy, connected, state)[0], _DUMMY_ROWS)
            action = policy.best_action(as_outputs(policy.actor_outputs(inputs)), None)
            if (shape := tuple(action.shape)) != (wanted := (_DUMMY_ROWS, *(connectors.action_space.shape or ()))):
                raise ValueError(f"best_action gave the shape {list(shape)}, not {list(wanted)}")

    def actor(self, policy: Hooks, method: ActingMethod, with_masks: bool) -> ArrayActor:
        """Return the quickest form of `act`."""
        is_plain = are_usual() and not (policy.masks.is_in_obs or with_masks)
        return partial(self._choose if is_plain else self.act, policy, method)

    @with_usual_settings
    def act(
        self, policy: Hooks, method: ActingMethod, obs: Tree, mask: np.ndarray | None = None, **kwargs: Any
    ) -> Columns:
        return self._choose(policy, method, obs, policy.masks.for_acting(obs, mask), **kwargs)

    def outputs(self, policy: Hooks, obs: Tree, state: RNNState | None) -> Sequence[np.ndarray]:
        """Return the `actor_outputs` for the env's observations."""
        found: list[np.ndarray] = self._run(policy, "actor_outputs", obs, state, None)
        return found[:-1] if policy.has_memory else found

    @with_usual_settings
    def next_state(self, policy: Hooks, obs: Tree, state: RNNState) -> np.ndarray:
        found: np.ndarray = self._run(policy, "next_state", obs, state)[0]
        return found

    @with_usual_settings
    def value(self, policy: Hooks, obs: Tree, state: RNNState | None, mask: np.ndarray | None) -> np.ndarray:
        found: np.ndarray = self._run(policy, "state_value", obs, state, mask)[0]
        return found

    def best_action(self, policy: Hooks, outputs: Sequence[Any], mask: Any) -> Any:
        if hasattr(choose := policy.best_action, "takes_arrays") or isinstance(outputs[0], Tensor):
            return choose(outputs, mask)
        return self._step(policy, "best_action", len(outputs[0]))(list(outputs), mask)

    def _choose(
        self,
        policy: Hooks,
        method: ActingMethod,
        obs: Tree,
        mask: np.ndarray | None = None,
        state: RNNState | None = None,
        greedy: bool = False,
        **kwargs: Any,
    ) -> Columns:
        explores, draws = method == "collect" and not greedy, None
        if self._noise_size is None:
            self._noise_size = noise_size(policy.model)
        if self._noise_size and explores:
            draws = policy.act_rng.standard_normal(self._noise_size, np.float32)
        outputs = self._run(policy, "actor_outputs", obs, state, draws)
        next_state = outputs.pop() if policy.has_memory else None
        if not explores:
            chosen = self.best_action(policy, outputs, mask)
        elif hasattr(explore := policy.explore, "takes_arrays"):
            chosen = explore(outputs, mask, **kwargs)
        else:
            chosen = self._step(policy, "explore", len(outputs[0]))(outputs, mask, kwargs)
        columns = chosen if type(chosen) is dict else {"action": chosen}
        if policy.records_distribution and method == "collect":
            distribution = policy.distribution
            if distribution.dimensions:
                columns["unclipped_action"] = columns["action"]
            shaped = outputs if mask is None else distribution.shaped(outputs, mask)
            columns.update(zip(distribution.output_names, shaped, strict=True))
        if (to_env := policy.connectors.model_to_env).active_stages:
            columns["action"] = to_env.array("action", columns["action"])
        if next_state is not None:
            columns["next_state"] = next_state
        return columns

    def _run(self, policy: Hooks, name: str, obs: Tree, state: Tree, *others: object) -> Any:
        """Run one of the `STEPS` that take the env's observations and the RNN state."""
        if (to_model := policy.connectors.env_to_model).active_stages:
            obs = to_model.array("obs", obs)
        rows = row_count(obs) if type(obs) is dict else len(obs)
        if policy.has_memory:
            return self._step(policy, name, rows)(obs, policy.initial_state(rows) if state is None else state, *others)
        return self._step(policy, name, rows)(obs, None, *others)

    def _step(self, policy: Hooks, name: str, rows: int) -> Callable[..., Any]:
        """Return one of the `STEPS` on arrays. Each number of rows needs a capture, so unusual ones run eagerly."""
        if self.compiled_outputs is not None and name == "actor_outputs":
            return partial(self._eagerly, policy, partial(actor_outputs, outputs_of=self.compiled_outputs))
        if not policy.fast_path:
            return partial(self._eagerly, policy, STEPS[name])
        # Values are asked for only once an iteration.
        if rows in self._usual_rows or rows % _FEW_ROWS == 0 or (rows < _FEW_ROWS and name not in _OF_ROLLOUTS):
            return policy.fast_path[name]
        return partial(policy.fast_path[name].eagerly, "that number of rows is too rare to be worth a capture")

    def _eagerly(self, policy: Hooks, step: Callable[..., Any], *args: object) -> Any:
        with at_precision(self._is_in_bfloat16):
            found = step(policy, *(_on_device(each, policy.device) for each in args))
        # Copies, because an output such as log_std may be a view of a parameter.
        return [each.numpy(force=True).copy() for each in found] if type(found) is list else to_arrays(found)


def _on_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Batch):
        return value if device.type == "cpu" else value.to(device)
    if type(value) is dict:
        return {name: _on_device(each, device) for name, each in value.items()}
    if type(value) is list:
        return [_on_device(each, device) for each in value]
    return to_device(value, device) if isinstance(value, np.ndarray | Tensor) else value
