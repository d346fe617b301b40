"""Advantages for on-policy learners."""

from typing import Any

import numpy as np
import torch

from middleware.rollout import require_methods
from pipeline import Batch, OnlineRLContext, Role, declare
from pipeline.batch import check_end_idx, to_arrays
from pipeline.returns import gae
from pipeline.wiring import Middleware


@declare(
    role=Role.LEARNER,
    reads=[("trajectories", "episodes")],
    writes=["train_data"],
    hint="Add a StepCollector or an EpisodeCollector before it.",
)
class gae_estimator(Middleware):
    """Writes `ctx.train_data`: the collected rows, with the columns `value`, `adv` and `value_target`."""

    def __init__(self, cfg: Any, policy: Any) -> None:
        require_methods(policy, "value")
        self._policy = policy
        self._gamma = cfg.policy.gamma
        self._lambda = cfg.policy.get("gae_lambda", 0.95)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if ctx.trajectories is not None:
            batch, end_idx = Batch(ctx.trajectories), ctx.trajectory_end_idx
        elif ctx.episodes:
            batch, end_idx = Batch.cat(ctx.episodes), []
        else:
            return
        terminated = to_arrays(batch.terminated).astype(bool)
        last = terminated | to_arrays(batch.truncated).astype(bool)
        last[list(check_end_idx(end_idx, len(batch)))] = True
        if "env_data_id" in batch:
            episode = to_arrays(batch.env_data_id)
            last[:-1] |= episode[:-1] != episode[1:]

        value = self._value(batch.obs)
        # Elsewhere next_obs is the following row's obs, whose value is known.
        next_value = np.roll(value, -1)
        open_ends = np.flatnonzero(last & ~terminated)
        if len(open_ends):
            next_value[open_ends] = self._value(batch.next_obs[torch.from_numpy(open_ends)])
        adv = gae(to_arrays(batch.reward), value, next_value, terminated, last, self._gamma, self._lambda)
        batch.value, batch.adv, batch.value_target = value, adv, adv + value
        ctx.train_data = batch

    def _value(self, obs: Any) -> np.ndarray:
        with torch.no_grad():
            return np.array(to_arrays(self._policy.value(obs)), np.float32).reshape(-1)
