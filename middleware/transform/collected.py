"""Reads what a collector has delivered, whether as trajectories or as episodes."""

import numpy as np

from middleware.transform.next_obs import with_next_obs
from pipeline import Batch, OnlineRLContext

COLLECTED = ("trajectories", "episodes")


NEEDS_COLLECTOR = "Add a collector before it."


def collected(ctx: OnlineRLContext) -> tuple[Batch | None, list[int]]:
    """Return the trajectories, or else the episodes end to end, as a new batch, and its end indices."""
    if ctx.trajectories is not None:
        return Batch(with_next_obs(ctx, ctx.trajectories)), ctx.trajectory_end_idx
    if not ctx.episodes:
        return None, []
    return with_next_obs(ctx, Batch.cat(ctx.episodes)), (np.cumsum([len(each) for each in ctx.episodes]) - 1).tolist()
