"""The fused update of DQN, which computes the same as `DQNPolicy.loss`."""

from typing import Any

import numpy as np

from pipeline.config.schema.common import PolicySettings
from pipeline.data.trees import Columns
from pipeline.fused.adam import FusedAdam
from pipeline.fused.guard import Guard, per_row
from pipeline.fused.layers import FusedMLP
from pipeline.models.optimizers import check_finite, gather_parameters
from pipeline.system.jit import helper, kernel

_LOSS_DTYPES = tuple(map(np.dtype, (np.int64, np.float32, np.bool_, np.float32)))
_NONE = np.empty(0, np.float32)


@helper
def _q_value(output: np.ndarray, row: int, action: int, dueling: bool) -> Any:
    if not dueling:
        return output[row, action]
    total = 0.0
    for j in range(1, output.shape[1]):
        total += output[row, j]
    return output[row, 0] + output[row, action + 1] - total / (output.shape[1] - 1)


@kernel(f"UniTuple(f8, 2)({'f4[:, ::1], ' * 4}i8[:], f4[:], b1[:], f4[:], f4[:], f4[:], b1)")
def _td_gradient(
    output: np.ndarray,
    gradient: np.ndarray,
    chooser: np.ndarray,
    next_output: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    discount: np.ndarray,
    weight: np.ndarray,
    td_error: np.ndarray,
    dueling: bool,
) -> tuple[float, float]:
    """`weight` and the output `td_error` may be empty."""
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
        huber = pull * (error - 0.5 * pull)
        if len(weight):
            td_error[i] = error
            huber, pull = huber * weight[i], pull * weight[i]
        loss += huber
        total_q += q
        for j in range(first, width):
            gradient[i, j] = -pull / rows / (width - 1) if dueling else 0.0
        if dueling:
            gradient[i, 0] = pull / rows
        gradient[i, first + action[i]] += pull / rows
    return loss / rows, total_q / rows


class FusedDQN(Guard):
    def __init__(self, policy: Any) -> None:
        model, target, optimizer = policy.model, policy.target_model, policy.optimizer
        self._target = FusedMLP(target.layers, gather_parameters(list(target.parameters())))
        self._adam = FusedAdam(optimizer)
        self._online = FusedMLP(model.layers, optimizer.weights, optimizer.gradient)
        self._dueling = model.dueling
        self._gammas_for, self._gammas = (0, 0.0), np.empty(0, np.float32)
        super().__init__(policy, ["optimizer"], ["target_model"])

    def actor_outputs(self, obs: np.ndarray) -> tuple[np.ndarray]:
        output = self._online.predict(obs)
        if self._dueling:
            output = output[:, 1:] + (output[:, :1] - output[:, 1:].sum(1, keepdims=True) / (output.shape[1] - 1))
        return (output,)

    def update(self, rows: Columns, weight: np.ndarray | None, settings: PolicySettings) -> dict[str, Any]:
        obs, next_obs, discount = rows["obs"], rows["next_obs"], rows.get("discount")
        if discount is None:
            if (len(obs), settings.gamma) != self._gammas_for:
                self._gammas_for, self._gammas = (
                    (len(obs), settings.gamma),
                    np.full(len(obs), settings.gamma, np.float32),
                )
            discount = self._gammas
        columns = per_row(len(obs), (rows["action"], rows["reward"], rows["terminated"], discount), _LOSS_DTYPES)
        if len(next_obs) != len(obs):
            raise ValueError(f"The batch has {len(obs)} rows of obs, but {len(next_obs)} of next_obs.")

        td_error = _NONE
        if weight is not None:
            (weight,), td_error = per_row(len(obs), [weight], [np.float32]), np.empty(len(obs), np.float32)

        next_output = self._target.predict(next_obs)
        chooser = self._online.predict(next_obs) if settings["double"] else next_output
        loss, q_value = _td_gradient(
            self._online.forward(obs),
            self._online.out_gradient,
            chooser,
            next_output,
            *columns,
            _NONE if weight is None else weight,
            td_error,
            self._dueling,
        )
        check_finite("loss", loss)
        self._online.backward()
        grad_norm = self._adam.clip_and_step(settings.learn.max_grad_norm)
        metrics = {"loss": loss, "q_value": q_value, "grad_norm": grad_norm}
        return metrics if weight is None else metrics | {"td_error": td_error}
