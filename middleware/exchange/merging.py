"""What a collector hands in, and how several of those become one context."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from middleware.transform.compact import with_next_obs
from pipeline import Batch, OnlineRLContext, Role, declare
from pipeline.connectors.stages.episodes import padded
from pipeline.data.batch import to_arrays, with_same_columns
from pipeline.data.segments import check_end_idx


@dataclass
class Piece:
    collector: int
    env_steps: int = 0
    env_episodes: int = 0
    seconds: float = 0.0
    finish: bool = False
    trajectories: Any = None
    end_idx: Sequence[int] = ()
    episodes: list[Any] | None = None
    fields: dict[str, Any] = field(default_factory=dict)

    def take_rows(self, ctx: OnlineRLContext) -> None:
        if ctx.trajectories is not None:
            self.trajectories = to_arrays(with_next_obs(ctx, ctx.trajectories))
            self.end_idx = check_end_idx(ctx.trajectory_end_idx, len(ctx.trajectories))
        if ctx.episodes is not None:
            self.episodes = [to_arrays(with_next_obs(ctx, each)) for each in ctx.episodes]


def merge(ctx: OnlineRLContext, pieces: Sequence[Piece], lanes: Mapping[int, int]) -> None:
    """Collector after collector, each with its `lanes` envs, whether it handed in no piece or several."""
    pieces = sorted(pieces, key=lambda piece: piece.collector)
    if with_rows := [piece for piece in pieces if piece.trajectories is not None]:
        firsts = dict(
            zip(sorted(lanes), np.cumsum([0, *(lanes[each] for each in sorted(lanes))]).tolist(), strict=False)
        )
        lane_of_row = np.concatenate([firsts[each.collector] + _lanes_of_rows(each.end_idx) for each in with_rows])
        batch = _joined([Batch(piece.trajectories) for piece in with_rows])
        is_in_order = (np.diff(lane_of_row) >= 0).all()
        ctx.trajectories = batch if is_in_order else batch[torch.from_numpy(lane_of_row.argsort(kind="stable"))]
        ctx.trajectory_end_idx = (np.bincount(lane_of_row, minlength=sum(lanes.values())).cumsum() - 1).tolist()
        ctx.collector_end_idx = [ctx.trajectory_end_idx[firsts[each] + lanes[each] - 1] for each in sorted(lanes)]
    if any(piece.episodes is not None for piece in pieces):
        ctx.episodes = list(with_same_columns([Batch(each) for piece in pieces for each in piece.episodes or ()]))
    for name in dict.fromkeys(name for piece in pieces for name in piece.fields):
        setattr(ctx, name, _combined([piece.fields[name] for piece in pieces if name in piece.fields]))


@declare(
    role=Role.LEARNER,
    reads=["trajectories"],
    may_read=["collector_end_idx"],
    writes=["train_data"],
    hint="Add a StepCollector before it.",
)
def stack_collectors(ctx: OnlineRLContext) -> None:
    """Write `ctx.train_data` of shape [collectors, most rows, ...], zero-padded, with a `mask` of the real steps."""
    lengths = np.diff([-1, *(ctx.collector_end_idx or [len(ctx.trajectories) - 1])]).tolist()
    ctx.train_data, mask = padded(with_next_obs(ctx, ctx.trajectories), lengths, max(lengths))
    ctx.train_data.mask = mask


def _lanes_of_rows(end_idx: Iterable[int]) -> np.ndarray:
    lengths = np.diff([-1, *end_idx])
    return np.arange(len(lengths)).repeat(lengths)


def _joined(batches: list[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else Batch.cat(with_same_columns(batches))


def _combined(values: list[Any]) -> Any:
    """Lists and batches are joined and dicts merged. Of anything else, the last collector's holds."""
    if all(isinstance(each, list) for each in values):
        return [item for each in values for item in each]
    if all(isinstance(each, dict) for each in values):
        return {name: item for each in values for name, item in each.items()}
    return _joined(values) if all(isinstance(each, Batch) for each in values) else values[-1]
