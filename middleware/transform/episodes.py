"""Middleware that cut, regroup or pad the episodes that a collector has delivered."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from middleware.transform.collected import COLLECTED, NEEDS_COLLECTOR, collected
from middleware.transform.next_obs import with_next_obs
from pipeline import Batch, OnlineRLContext, Role, TrainingError, UsageError, declare
from pipeline.connectors.stages.episodes import padded
from pipeline.data import trees
from pipeline.data.batch import to_arrays, with_same_columns
from pipeline.data.placement import accelerator_of
from pipeline.data.segments import segment_ends
from pipeline.envs import EnvManager
from pipeline.envs.timestep import LONGEST_EPISODE
from pipeline.kernel.declarations import Middleware
from pipeline.system.memory import available_memory

_BLOCK = 256


@declare(role=Role.COLLECTOR, reads=["trajectories"], writes=["trajectories"], hint=NEEDS_COLLECTOR)
def truncate_cuts(ctx: OnlineRLContext) -> None:
    """Mark each env's last row as truncated, unless it ended its episode anyway. The envs go on."""
    batch = ctx.trajectories
    last = torch.tensor([end for end in set(ctx.trajectory_end_idx) if end >= 0], dtype=torch.long, device="cpu")
    cut = last[~batch.done[last].cpu()]
    batch.truncated[cut] = batch.done[cut] = True


@declare(role=Role.COLLECTOR, reads=[COLLECTED], hint=NEEDS_COLLECTOR)
class reset_each_iteration(Middleware):
    """Reset all envs after each collection. The episodes that this cuts end as truncated."""

    def __init__(self, env: EnvManager) -> None:
        self._env = env

    def __call__(self, ctx: OnlineRLContext) -> None:
        if ctx.trajectories is not None:
            truncate_cuts(ctx)
        self._env.reset()


@declare(role=Role.COLLECTOR, reads=["trajectories"], writes=["episodes"], hint="Add a StepCollector before it.")
class whole_episodes(Middleware):
    """Turn `ctx.trajectories` into the `ctx.episodes` that are now complete, holding back the unfinished ones."""

    def __init__(self) -> None:
        self._unfinished: dict[int, list[Batch]] = defaultdict(list)
        self._last_delivered: dict[int, int] = {}

    def __call__(self, ctx: OnlineRLContext) -> None:
        batch = with_next_obs(ctx, ctx.trajectories)
        ctx.episodes, ctx.trajectories = [], None
        if (device := accelerator_of(batch)) is not None:  # One copy costs less than a read for each piece.
            batch = batch.to("cpu")
        for start, stop in _segments(batch, ctx.trajectory_end_idx):
            env, piece = int(np.searchsorted(ctx.trajectory_end_idx, start)), batch[start:stop]
            episode_id, held = int(piece.env_data_id[0]), self._unfinished[env]
            if episode_id == self._last_delivered.get(env):
                raise UsageError(
                    "An episode went on after a row that was marked done. Put whole_episodes before truncate_cuts."
                )
            if held and held[0].env_data_id[0] != episode_id:  # A fault cut it after its last row was handed out.
                held[-1].truncated[-1] = held[-1].done[-1] = True
                ctx.episodes.append(self._deliver(env))
            self._unfinished[env].append(piece.clone())
            if piece.done[-1]:
                ctx.episodes.append(self._deliver(env))
            else:
                _compact(self._unfinished[env], len(ctx.trajectory_end_idx))
        if device is not None:
            ctx.episodes = [episode.to(device) for episode in ctx.episodes]

    def state_dict(self) -> dict[str, Any]:
        return {"unfinished": self._unfinished, "last_delivered": self._last_delivered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unfinished, self._last_delivered = state["unfinished"], state["last_delivered"]

    def _deliver(self, env: int) -> Batch:
        episode = Batch.cat(with_same_columns(self._unfinished.pop(env)))
        self._last_delivered[env] = int(episode.env_data_id[0])
        return episode


def _compact(pieces: list[Batch], env_num: int) -> None:
    """Join an unfinished episode's short pieces, whose objects outweigh their rows, and refuse one that never ends."""
    if len(pieces) >= _BLOCK and len(pieces[-_BLOCK]) < _BLOCK:
        pieces[-_BLOCK:] = [Batch.cat(with_same_columns(pieces[-_BLOCK:]))]
    if len(pieces[-1]) < _BLOCK:
        return
    rows, row = sum(map(len, pieces)), to_arrays(pieces[-1][:1])
    size = rows * sum(leaf.nbytes for _, leaf in trees.leaves(row))
    if rows > LONGEST_EPISODE or size * env_num > available_memory():  # Delivering the episodes takes a copy.
        raise TrainingError(
            f"After {rows:,} steps, an episode that whole_episodes waits for has not ended. It holds "
            f"{LONGEST_EPISODE:,} steps of one, as far as the memory allows. Give the env a time limit with "
            "env.max_episode_steps."
        )


@declare(role=Role.LEARNER, reads=[COLLECTED], writes=["train_data"], hint=NEEDS_COLLECTOR)
def pad_episodes(ctx: OnlineRLContext) -> None:
    """Write `ctx.train_data` of shape [pieces, longest, ...], zero-padded, with a `mask` of the real steps.

    The pieces are `ctx.episodes`, or `ctx.trajectories` split wherever an episode or an env's rows end.
    """
    batch, end_idx = collected(ctx)
    if batch is None:
        return
    lengths = [stop - start for start, stop in _segments(batch, end_idx)]
    ctx.train_data, mask = padded(batch, lengths, max(lengths))
    ctx.train_data.mask = mask


@declare(role=Role.LEARNER, reads=[COLLECTED], writes=["train_data"], hint=NEEDS_COLLECTOR)
def concat_episodes(ctx: OnlineRLContext) -> None:
    """Write `ctx.train_data`: the episodes end to end, with a `mask` that is true throughout."""
    batch, _ = collected(ctx)
    if batch is not None:
        ctx.train_data = batch
        batch.mask = torch.ones_like(batch.done)


def _segments(batch: Batch, end_idx: list[int]) -> list[tuple[int, int]]:
    return list(pairwise([0, *(np.flatnonzero(segment_ends(batch, end_idx)) + 1).tolist()]))
