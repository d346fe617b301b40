"""Advantages for on-policy learners."""

from typing import Any

import numpy as np
import torch

from middleware.reshape import collected
from middleware.statistics import connectors_of, update_statistics
from pipeline import Batch, OnlineRLContext, Role, UsageError, declare
from pipeline.acting import require_methods
from pipeline.batch import stretch_ends, to_arrays
from pipeline.returns import gae, vtrace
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
        steps = to_arrays(batch.reward), value, next_value, terminated, last
        batch.adv, batch.value_target = self._estimate(batch, *steps)
        batch.value, ctx.train_data = value, batch

    def _estimate(self, batch: Batch, *steps: Any) -> tuple[np.ndarray, np.ndarray]:
        reward, value, next_value, terminated, last = steps
        adv = gae(reward, value, next_value, terminated, last, self._gamma, self._lambda)
        return adv, adv + value

    def _value(self, obs: Any) -> np.ndarray:
        with torch.no_grad():
            return np.array(to_arrays(self._policy.value(obs)), np.float32).reshape(-1)


class vtrace_estimator(gae_estimator):
    """The same by V-trace, which corrects for rows that an older policy collected."""

    def __init__(self, cfg: Any, policy: Any) -> None:
        super().__init__(cfg, policy)
        if not hasattr(policy, "importance_ratio"):
            raise UsageError(f"vtrace_estimator needs importance_ratio(batch), which {type(policy).__name__} lacks.")
        self._max_rho, self._max_c = cfg.policy.get("max_rho", 1.0), cfg.policy.get("max_c", 1.0)

    def _estimate(self, batch: Batch, *steps: Any) -> tuple[np.ndarray, np.ndarray]:
        reward, value, next_value, terminated, last = steps
        ratio = to_arrays(self._policy.importance_ratio(batch))
        rho, trace = np.minimum(ratio, self._max_rho), self._lambda * np.minimum(ratio, self._max_c)
        return vtrace(reward, value, next_value, terminated, last, self._gamma, rho, trace)
