"""Merging the collectors' data into one context."""

import numpy as np

import middleware as mw
from middleware.exchange.merging import merge
from middleware.exchange.messages import CollectedData
from pipeline import OnlineRLContext


def test_rows_merge_by_env_and_stack_by_collector():
    def data(collector, numbers, end_idx):
        return CollectedData(collector, trajectories={"number": np.array(numbers)}, end_idx=end_idx)

    ctx = OnlineRLContext()
    merge(ctx, [data(2, [20], [0]), data(0, [0, 5], [0, 1]), data(0, [1, 6], [0, 1])], {0: 2, 1: 1, 2: 1})
    assert (ctx.trajectories.number.tolist(), ctx.trajectory_end_idx) == ([0, 1, 5, 6, 20], [1, 3, 3, 4])
    mw.stack_collectors(ctx)
    assert ctx.train_data.number.tolist() == [[0, 1, 5, 6], [0] * 4, [20, 0, 0, 0]]
    assert ctx.train_data.mask.sum(1).tolist() == [4, 0, 1]


def test_lists_are_joined_and_dicts_merged_and_otherwise_the_last_collector_wins():
    ctx = OnlineRLContext()
    collected = [CollectedData(rank, fields={"ranks": [rank], "metrics": {rank: 1}, "last": rank}) for rank in (1, 0)]
    merge(ctx, collected, {})
    assert (ctx.ranks, ctx.metrics, ctx.last, ctx.trajectories) == ([0, 1], {0: 1, 1: 1}, 1, None)
