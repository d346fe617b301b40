"""Merges what several collectors have handed in into one context."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from middleware.exchange.messages import CollectedData
from middleware.transform.next_obs import with_next_obs
from pipeline import Batch, OnlineRLContext, Role, declare
from pipeline.connectors.stages.episodes import padded
from pipeline.data.batch import with_same_columns


def merge(ctx: OnlineRLContext, collected: Sequence[CollectedData], env_counts: Mapping[int, int]) -> None:
    """Write the rows env after env, in the collectors' order, whether a collector has handed in no batch or several.

    `env_counts` says how many envs each collector has.
    """
    collected = sorted(collected, key=lambda data: data.collector)
    if with_rows := [data for data in collected if data.trajectories is not None]:
        _merge_trajectories(ctx, with_rows, env_counts)
    if any(data.episodes is not None for data in collected):
        ctx.episodes = list(with_same_columns([Batch(each) for data in collected for each in data.episodes or ()]))
    for name in dict.fromkeys(name for data in collected for name in data.fields):
        setattr(ctx, name, _combined([data.fields[name] for data in collected if name in data.fields]))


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


def _merge_trajectories(ctx: OnlineRLContext, collected: list[CollectedData], env_counts: Mapping[int, int]) -> None:
    collectors = sorted(env_counts)
    first_env = dict(zip(collectors, accumulate((env_counts[each] for each in collectors), initial=0), strict=False))
    env_of_row = np.concatenate([first_env[data.collector] + _env_of_each_row(data.end_idx) for data in collected])
    batch = _joined([Batch(data.trajectories) for data in collected])
    is_in_order = (np.diff(env_of_row) >= 0).all()
    ctx.trajectories = batch if is_in_order else batch[torch.from_numpy(env_of_row.argsort(kind="stable"))]
    ctx.trajectory_end_idx = (np.bincount(env_of_row, minlength=sum(env_counts.values())).cumsum() - 1).tolist()
    ctx.collector_end_idx = [ctx.trajectory_end_idx[first_env[each] + env_counts[each] - 1] for each in collectors]


def _env_of_each_row(end_idx: Iterable[int]) -> np.ndarray:
    lengths = np.diff([-1, *end_idx])
    return np.arange(len(lengths)).repeat(lengths)


def _joined(batches: list[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else Batch.cat(with_same_columns(batches))


def _combined(values: list[Any]) -> Any:
    """Join lists and batches, and merge dicts. Of anything else, take the last collector's value."""
    if all(isinstance(each, list) for each in values):
        return [item for each in values for item in each]
    if all(isinstance(each, dict) for each in values):
        return {name: item for each in values for name, item in each.items()}
    return _joined(values) if all(isinstance(each, Batch) for each in values) else values[-1]
