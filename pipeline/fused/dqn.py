"""DQN. Mirrors `DQNPolicy.loss`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.batch import Batch
from pipeline.fused.adam import FusedAdam
from pipeline.fused.guard import Guard, NetworkSnapshot, check_columns
from pipeline.fused.jit import kernel
from pipeline.fused.layers import FusedMLP, float_array
from pipeline.models.networks import QNetwork
from pipeline.models.optim import FlatAdam


@kernel("f8(f4[:, ::1], i8, i8, b1)")
def _q_value(output: np.ndarray, row: int, action: int, dueling: bool) -> Any:
    if not dueling:
        return output[row, action]
    total = 0.0
    for j in range(1, output.shape[1]):
        total += output[row, j]
    return output[row, 0] + output[row, action + 1] - total / (output.shape[1] - 1)


@kernel("UniTuple(f8, 2)(f4[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1], i8[::1], f4[::1], b1[::1], f4[::1], b1)")
def _td_gradient(
    output: np.ndarray,
    gradient: np.ndarray,
    chooser: np.ndarray,
    next_output: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    discount: np.ndarray,
    dueling: bool,
) -> tuple[float, float]:
    rows, width = output.shape
    first = 1 if dueling else 0
    loss = total_q = 0.0
    for i in range(rows):
        if action[i] < 0 or action[i] >= width - first:
            raise IndexError("The batch has an action that is not in the action space.")
        best = first
        for j in range(first, width):
            best = j if chooser[i, j] > chooser[i, best] else best
        future = 0.0 if terminated[i] else discount[i] * _q_value(next_output, i, best - first, dueling)
        q = _q_value(output, i, action[i], dueling)
        error = q - reward[i] - future
        pull = 1.0 if error > 1.0 else (-1.0 if error < -1.0 else error)  # This way round, NaN passes.
        loss += pull * (error - 0.5 * pull)
        total_q += q
        for j in range(first, width):
            gradient[i, j] = -pull / rows / (width - 1) if dueling else 0.0
        if dueling:
            gradient[i, 0] = pull / rows
        gradient[i, first + action[i]] += pull / rows
    return loss / rows, total_q / rows


class FusedDQN(Guard):
    def __init__(self, model: QNetwork, target: QNetwork, optimizer: FlatAdam, loss: Callable[..., Any]) -> None:
        super().__init__(model, optimizer, loss)
        self._target_snapshot = NetworkSnapshot(target)
        self._adam = FusedAdam(optimizer)
        self._online = FusedMLP(model.layers, self._adam.gradients)
        self._target = FusedMLP(target.layers)
        self._dueling = model.dueling

    def can_learn(self, policy: Any) -> bool:
        return super().can_learn(policy) and self._target_snapshot.matches(policy.target_model)

    def q_values(self, obs: Tensor) -> np.ndarray:
        output = self._online(float_array(obs))
        if self._dueling:
            advantage = output[:, 1:]
            output = advantage + (output[:, :1] - np.add.reduce(advantage, 1, keepdims=True) / advantage.shape[1])
        return output

    def update(self, batch: Batch, settings: Any) -> dict[str, float]:
        obs, next_obs, reward = float_array(batch.obs), float_array(batch.next_obs), float_array(batch.reward)
        action = np.ascontiguousarray(batch.action.numpy(), np.int64)
        terminated = np.ascontiguousarray(batch.terminated.numpy(), bool)
        if "discount" in batch:
            discount = float_array(batch.discount)
        else:
            discount = np.empty(len(next_obs), np.float32)
            discount.fill(settings.gamma)
        check_columns(len(obs), (action, reward, terminated, discount, next_obs[:, 0]))

        next_output = self._target(next_obs)
        chooser = self._online(next_obs) if settings.double else next_output
        output, gradient = self._online.forward(obs)
        loss, q_value = _td_gradient(
            output, gradient, chooser, next_output, action, reward, terminated, discount, self._dueling
        )
        self._online.backward(obs)
        return {"loss": loss, "q_value": q_value, "grad_norm": self._adam.clip_and_step(settings.learn.max_grad_norm)}
