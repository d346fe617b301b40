"""Epsilon-greedy exploration."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from pipeline.config.validated import Config
from pipeline.data.batch import to_arrays
from pipeline.kernel.errors import log
from pipeline.system.seeding import UniformStream


class EpsilonGreedy(UniformStream):
    """Replaces each best action, with probability `eps`, by a random one of the `actions` that the mask allows."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__(cfg.seed, "exploration")
        self._actions, schedule = actions, cfg.policy.get("eps", 0.0)
        self._should_warn = isinstance(schedule, Mapping)
        self._final_eps: float = schedule["end"] if self._should_warn else schedule

    def __call__(
        self, best: Tensor | np.ndarray, eps: float | None = None, mask: Tensor | np.ndarray | None = None
    ) -> np.ndarray:
        """Return the actions to take. Without `eps`, the final value of the schedule `policy.eps` holds."""
        if eps is None:
            eps = self._final_eps
            if self._should_warn:
                self._should_warn = False
                log.warning(
                    "The policy explores at its final epsilon, %g, throughout. Add eps_greedy_handler(cfg).", eps
                )
        action: np.ndarray = best if type(best) is np.ndarray else to_arrays(best)
        for row in range(len(action)):
            if (draw := self.next()) < eps:  # Below eps, draw / eps is uniform, and picks the action.
                allowed = range(self._actions) if mask is None else np.flatnonzero(to_arrays(mask[row]))
                action[row] = allowed[int(draw / min(eps, 1.0) * len(allowed))]
        return action
