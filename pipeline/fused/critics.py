"""The Q critics of SAC, TD3 and DDPG. Their losses are a few NumPy calls, which cost little beside the layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pipeline.config.schema.learning import LearnSettings
from pipeline.data.trees import Columns
from pipeline.fused.adam import FusedAdam
from pipeline.fused.guard import per_row
from pipeline.fused.layers import FusedMLP, f32
from pipeline.fused.parallel_passes import run_all
from pipeline.models.networks import Critics
from pipeline.models.optimizers import FlatAdam, check_finite, gather_parameters
from pipeline.system.jit import kernel


@kernel("void(f4[::1], f4[::1], f4)")
def soft_update(target: np.ndarray, online: np.ndarray, tau: np.float32) -> None:
    """Do what torch's `lerp_` does, whose idle threads would spin on the core that our second thread needs."""
    for i in range(len(target)):
        target[i] += tau * (online[i] - target[i])


class FusedCritics:
    def __init__(self, online: Critics, target: Critics, optimizer: FlatAdam, gamma: float, threads: int) -> None:
        target_weights = gather_parameters(list(target.parameters()))
        self._weights, self._target_weights = optimizer.weights.numpy(), target_weights.numpy()
        self._members = [FusedMLP(member, optimizer.weights, optimizer.gradient) for member in online.members]
        self._targets = [FusedMLP(member, target_weights) for member in target.members]
        self._adam, self._gamma, self._threads = FusedAdam(optimizer), gamma, threads

    def side_by_side(self, jobs: Sequence[Callable[[], Any]], rows: int) -> list[Any]:
        """Run jobs that each cost about as much as one critic's pass, on two threads if that pays."""
        return run_all(jobs, rows * len(self._weights) // len(self._members), self._threads)

    def fit(
        self,
        rows: Columns,
        share: np.ndarray,
        next_action: np.ndarray,
        entropy_bonus: np.ndarray | float,
        scale: float,
        settings: LearnSettings,
    ) -> tuple[dict[str, float], np.ndarray]:
        """Take one step on `scale` times the squared errors, of which each row has its `share`.

        Returns the metrics, and the TD errors [members, rows]. `entropy_bonus` is added to the lowest next Q value.
        """
        count = len(share)
        reward, terminated = per_row(count, (rows["reward"], rows["terminated"]), (f32, np.bool_))
        discount = per_row(count, [rows["discount"]], [f32])[0] if "discount" in rows else self._gamma
        now, then = _joined(rows["obs"], rows["action"]), _joined(rows["next_obs"], next_action)
        passes = [partial(_both_forward, *pair, now, then) for pair in zip(self._members, self._targets, strict=True)]
        q, next_q = np.array(self.side_by_side(passes, count))[..., 0].swapaxes(0, 1)
        errors = q - (reward + discount * np.where(terminated, 0, next_q.min(axis=0) + entropy_bonus))
        pulls = errors * share
        loss = check_finite("loss", scale * float((pulls * errors).sum()))
        for member, pull in zip(self._members, pulls, strict=True):
            np.multiply(pull, 2 * scale, out=member.out_gradient[:, 0])
        self.side_by_side([member.backward for member in self._members], count)
        self._adam.clip_and_step(settings.max_grad_norm)
        return {"critic_loss": loss, "q_value": float(q.mean())}, errors

    def lowest(self, obs: np.ndarray, action: np.ndarray, members: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest Q value [rows] among the first `members`, and its gradient by the action."""
        joined = _joined(obs, action)
        passes = [partial(_value_and_slope, member, joined, action.shape[1]) for member in self._members[:members]]
        found = self.side_by_side(passes, len(obs))
        if len(found) == 1:
            return found[0]  # type: ignore[no-any-return]
        (q, slope), (other_q, other_slope) = found
        to_other = (np.sign(q - other_q)[:, None] + 1) / 2  # A tie is split evenly.
        return np.minimum(q, other_q), slope * (1 - to_other) + other_slope * to_other

    def sync_targets(self, tau: float) -> None:
        soft_update(self._target_weights, self._weights, tau)


def row_shares(rows: Columns, weight: np.ndarray | None) -> np.ndarray:
    """Return each row's factor in a weighted mean."""
    count = len(rows["obs"])
    return np.full(count, 1 / count, f32) if weight is None else per_row(count, [weight], [f32])[0] / count


def _joined(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    return np.concatenate([obs, action], axis=1, dtype=f32)


def _both_forward(member: FusedMLP, target: FusedMLP, now: np.ndarray, then: np.ndarray) -> tuple[np.ndarray, ...]:
    next_q = target.forward(then)
    return member.forward(now), next_q


def _value_and_slope(member: FusedMLP, joined: np.ndarray, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    q = member.forward(joined)[:, 0]
    member.out_gradient.fill(1)
    return q, member.input_gradient(dimensions)
