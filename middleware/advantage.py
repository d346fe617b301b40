"""Advantages for on-policy learners."""

from typing import Any

import numpy as np
import torch

from middleware.reshape import collected
from middleware.statistics import connectors_of, update_statistics
from pipeline import OnlineRLContext, Role, declare
from pipeline.acting import require_methods
from pipeline.batch import stretch_ends, to_arrays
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
        self._policy, self.holds = policy, [policy]
        self._gamma = cfg.policy.gamma
        self._lambda = cfg.policy.get("gae_lambda", 0.95)

    def __call__(self, ctx: OnlineRLContext) -> None:
        batch, end_idx = collected(ctx)
        if batch is None:
            return
        if (connectors := connectors_of(self._policy)) is not None and connectors.has_statistics:
            update_statistics(ctx, connectors)
        terminated, last = to_arrays(batch.terminated).astype(bool), stretch_ends(batch, end_idx)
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
