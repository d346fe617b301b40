"""The score of an episode, where it is not the sum of the rewards that the learner is given.

A wrapper reports it in `info`, which reaches the manager from wherever the env runs.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.infos import entry_of, some_has
from pipeline.envs.layers import InsertedLayer
from pipeline.envs.timestep import Episode, Timestep
from pipeline.envs.wrappers import AnyEnv, AnyVectorEnv, StepResult

RETURN_KEY = "rlpipe_return"  # The score so far. It is in every info, also in a reset's.
LENGTH_KEY = "rlpipe_length"  # The steps so far, if they span several of the learner's episodes.
GOES_ON_KEY = "rlpipe_goes_on"  # True in a step that ends the learner's episode, but not the one that is scored.


def scored_episodes(step: Timestep) -> Sequence[Episode]:
    """Return the episodes that ended in this step, as they are to be logged and evaluated."""
    if not (step.finished and some_has(step.info, RETURN_KEY)):
        return step.finished
    scored = []
    for env_id, total, length in step.finished:
        info = step.info[int(np.searchsorted(step.env_id, env_id))]
        if entry_of(info, RETURN_KEY) is None:
            scored.append(Episode(env_id, total, length))
        elif not info.get(GOES_ON_KEY):
            scored.append(Episode(env_id, float(info[RETURN_KEY]), int(info.get(LENGTH_KEY, length))))
    return scored


class UnscaledReturn(InsertedLayer, gym.Wrapper[Any, Any, Any, Any]):
    """Totals the rewards beneath a wrapper that scales them by running statistics, whose units keep changing."""

    def __init__(self, env: AnyEnv) -> None:
        super().__init__(env)
        self._return = 0.0
        self._is_built = True

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._return = 0.0
        obs, info = self.env.reset(**kwargs)
        return obs, {RETURN_KEY: 0.0, **info}

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(np.asarray(reward).item())
        return obs, reward, terminated, truncated, {RETURN_KEY: self._return, **info}


class UnscaledRewards(InsertedLayer, gym.vector.VectorWrapper):
    """Keeps the latest rewards beneath a vector wrapper that scales them, for the manager to total."""

    def __init__(self, env: AnyVectorEnv) -> None:
        super().__init__(env)
        self.unscaled_rewards = np.zeros(env.num_envs)
        self._is_built = True

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.unscaled_rewards = np.array(result[1], np.float64).reshape(-1)
        return result
