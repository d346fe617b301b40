"""Acts with a policy's hooks: from the env's observations, through the connectors and the RNN, to the env's actions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pipeline.config.validated import is_eps_greedy
from pipeline.data.batch import Batch, map_tensors, to_arrays, to_device
from pipeline.data.spaces import example_rows
from pipeline.data.trees import Columns, Tree
from pipeline.models.encoders import Features, NetworkInput, recurrent_encoder_of
from pipeline.models.noisy import NoisyLinear, noise
from pipeline.policies.common import checks
from pipeline.policies.common.hooks import Hooks
from pipeline.policies.protocol import ActingMethod, ArrayActor, Observations

Method = TypeVar("Method", bound=Callable[..., object])
ArrayOutputs = Callable[[Tree], Sequence[np.ndarray]]  # Computes `actor_outputs` from arrays to arrays.
RNNState = Tensor | np.ndarray  # [rows, state size]
_DUMMY_ROWS = 5


def takes_arrays(method: Method) -> Method:
    """Mark an `explore` that works on NumPy arrays, or a `best_action` that works on both arrays and tensors.

    With a small network, that makes a step several times as quick.
    """
    method.takes_arrays = True  # type: ignore[attr-defined]
    return method


def as_outputs(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


class Inference:
    """The acting half of a policy. It is given the policy at each call, so that copies of that stay apart."""

    compiled_outputs: Callable[[NetworkInput], Tensor | Sequence[Tensor]] | None = None
    _is_noisy: bool | None = None

    def check(self, policy: Hooks) -> None:
        """Refuse connectors, a network or hooks that fail on a dummy batch."""
        connectors, obs = policy.connectors, example_rows(policy.connectors.recorded_space, _DUMMY_ROWS)
        checks.check_connected(self._connected(policy, obs), connectors.observation_space, _DUMMY_ROWS)
        checks.check_explore(policy.explore, is_eps_greedy(policy.cfg))
        with checks.trying_network(policy.model, policy.network_signature):
            policy.check_model(inputs := self.network_input(policy, obs, None)[0], _DUMMY_ROWS)
            action = policy.best_action(as_outputs(policy.actor_outputs(inputs)), None)
            if (shape := tuple(action.shape)) != (wanted := (_DUMMY_ROWS, *(connectors.action_space.shape or ()))):
                raise ValueError(f"best_action gave the shape {list(shape)}, not {list(wanted)}")

    def act(self, policy: Hooks, method: ActingMethod, obs: Tree, **kwargs: Any) -> Columns:
        shape = policy.connectors.recorded_space.shape
        has_one_row_axis = type(obs) is dict or shape is None or obs.ndim == len(shape) + 1
        outputs_of = self.outputs_function(policy) if has_one_row_axis else partial(self._torch_outputs, policy)
        return self._act(policy, outputs_of, method == "collect", obs, **kwargs)

    def actor(self, policy: Hooks, method: ActingMethod, with_masks: bool) -> ArrayActor:
        """Return the quickest form of `act`, which holds until the network is changed."""
        act = self._act if policy.has_memory or policy.masks.is_in_obs or with_masks else self._choose
        return partial(act, policy, self.outputs_function(policy), method == "collect")

    def outputs_function(self, policy: Hooks) -> ArrayOutputs:
        """Return the quickest form of `actor_outputs` on the env's arrays: the fused one if it applies, or torch's."""
        fast_path = policy.fast_path
        if fast_path is None or self.compiled_outputs is not None or (fused := fast_path.actor(policy)) is None:
            if self._is_noisy is None:
                self._is_noisy = any(isinstance(each, NoisyLinear) for each in policy.model.modules())
            return partial(self._torch_outputs, policy)
        to_model = policy.connectors.env_to_model
        return (lambda obs: fused(to_model.array("obs", obs))) if to_model.active_stages else fused

    @torch.no_grad()
    def network_input(self, policy: Hooks, obs: Observations, state: RNNState | None) -> tuple[Any, Tensor | None]:
        """Turn the observations of single steps into the network's input, and return that with the next RNN state."""
        inputs = self._connected(policy, obs)
        if not policy.has_memory:
            return inputs, None
        before = torch.as_tensor(policy.initial_state(len(inputs)) if state is None else state, device=policy.device)
        features, after = recurrent_encoder_of(policy.model).step(inputs, before)
        return Features(features), after

    def _act(
        self,
        policy: Hooks,
        outputs_of: ArrayOutputs,
        is_collecting: bool,
        obs: Tree,
        mask: np.ndarray | None = None,
        state: RNNState | None = None,
        **kwargs: Any,
    ) -> Columns:
        """Find the mask and step the RNN, and then choose."""
        mask, next_state = policy.masks.for_acting(obs, mask), None
        if policy.has_memory:
            obs, next_state = self.network_input(policy, obs, state)
        columns = self._choose(policy, outputs_of, is_collecting, obs, mask, **kwargs)
        return columns if next_state is None else columns | {"next_state": next_state.numpy(force=True)}

    def _choose(
        self,
        policy: Hooks,
        outputs_of: ArrayOutputs,
        is_collecting: bool,
        obs: Tree,
        mask: np.ndarray | None = None,
        greedy: bool = False,
        **kwargs: Any,
    ) -> Columns:
        if is_collecting and not greedy:
            if self._is_noisy:
                with noise(policy.act_rng, policy.model):
                    outputs = outputs_of(obs)
            else:
                outputs = outputs_of(obs)
            choose: Callable[..., Any] = policy.explore
        else:
            outputs, choose, kwargs = outputs_of(obs), policy.best_action, {}
        if hasattr(choose, "takes_arrays"):  # As `call_hook` does, without a further call on each step.
            chosen = choose(outputs, mask, **kwargs)
        else:
            chosen = call_hook(choose, outputs, mask, policy.device, **kwargs)
        columns = chosen if type(chosen) is dict else {"action": chosen}
        if is_collecting and policy.records_distribution:
            distribution = policy.distribution
            if distribution.dimensions:
                columns["unclipped_action"] = columns["action"]
            columns.update(
                zip(
                    distribution.output_names,
                    outputs if mask is None else distribution.shaped(outputs, mask),
                    strict=True,
                )
            )
        if (to_env := policy.connectors.model_to_env).active_stages:
            columns["action"] = to_env.array("action", columns["action"])
        return columns

    def _torch_outputs(self, policy: Hooks, obs: Tree) -> Sequence[np.ndarray]:
        with torch.no_grad():
            outputs = (self.compiled_outputs or policy.actor_outputs)(self._connected(policy, obs))
            if policy.records_distribution:
                outputs = policy.distribution.shaped(as_outputs(outputs))
            # Copies, because an output such as log_std may be a view of a parameter.
            return [output.numpy(force=True).copy() for output in as_outputs(outputs)]

    def _connected(self, policy: Hooks, obs: Observations | Features) -> Any:
        """Apply the `env_to_model` stages, and move the result to the device. `Features` pass as they are."""
        if type(obs) is Features:
            return obs
        to_model, device = policy.connectors.env_to_model, policy.device
        if type(obs) is np.ndarray and not to_model.active_stages:
            return to_device(obs, device)
        inputs: Tensor | Batch = to_model.column("obs", obs)
        return inputs if device.type == "cpu" else map_tensors(partial(to_device, device=device), inputs)


def call_hook(
    choose: Callable[..., Any], outputs: Sequence[Any], mask: Any, device: torch.device, **kwargs: object
) -> Tree:
    """Call `best_action` or `explore` on the outputs, as tensors unless it takes arrays."""
    if hasattr(choose, "takes_arrays"):
        return choose(outputs, mask, **kwargs)
    with torch.no_grad():
        tensors = [to_device(each, device) for each in outputs]
        return to_arrays(choose(tensors, None if mask is None else to_device(mask, device), **kwargs))
