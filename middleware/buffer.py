"""Into and out of the replay buffer."""

from collections.abc import Sequence
from typing import Any

from middleware.compact import with_next_obs
from pipeline import Batch, ConfigError, OnlineRLContext, Role, declare
from pipeline.context import LearningContext
from pipeline.errors import log
from pipeline.replay import ReplayBuffer
from pipeline.schedules import Every
from pipeline.wiring import Middleware


class data_pusher(Middleware):
    """Copies `ctx.trajectories`, or else `ctx.episodes`, into the buffer."""

    def __init__(self, cfg: Any, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        declare(
            role=Role.LEARNER,
            reads=[("trajectories", "episodes")],
            fills=[buffer],
            hint="Add a StepCollector or an EpisodeCollector before it.",
        )(self)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if ctx.trajectories is not None:
            self._push(ctx, ctx.trajectories, ctx.trajectory_end_idx)
        else:
            for episode in ctx.episodes or ():
                self._push(ctx, episode, None)

    def _push(self, ctx: OnlineRLContext, batch: Batch, end_idx: Sequence[int] | None) -> None:
        batch = with_next_obs(ctx, batch)
        self._buffer.add_columns(batch)  # The policy's outputs first appear after random warm-up.
        self._buffer.extend(batch, end_idx)


class offpolicy_data_fetcher(Middleware):
    """Samples `ctx.train_data`, which is None until the buffer holds one batch."""

    def __init__(self, cfg: Any, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._patience = Every(10_000)
        self._batch_size = cfg.policy.learn.batch_size
        if buffer.capacity < self._batch_size:
            raise ConfigError(
                f"replay.size: {buffer.capacity} rows can't fill policy.learn.batch_size={self._batch_size}, "
                f"so the learner would never update. Set it to {self._batch_size} or more."
            )
        if cfg.policy.get("nstep", 1) > buffer.unit.steps:
            raise ConfigError(
                f"policy.nstep: it is {cfg.policy.nstep}, but this buffer's samples span {buffer.unit.steps}. "
                "Build it with ReplayBuffer.from_config(cfg)."
            )
        declare(
            role=Role.LEARNER,
            writes=["train_data"],
            draws=[buffer],
            hint="Add data_pusher(cfg, buffer) after the collector, with the same buffer.",
        )(self)

    def __call__(self, ctx: LearningContext) -> None:
        if len(self._buffer) >= self._batch_size:
            ctx.train_data = self._buffer.sample(self._batch_size)
            return
        ctx.train_data = None
        if len(self._buffer) == 0 and self._patience.due(ctx.env_step) and ctx.total_step > 1:
            log.warning("The replay buffer is still empty after %d env steps. Is data_pusher missing?", ctx.env_step)
