"""Cuts the episodes of evaluation envs, in which a policy could go on for ever."""

import math
import warnings

import gymnasium as gym
import numpy as np

from pipeline.data import trees
from pipeline.envs.infos import entry_of
from pipeline.envs.layers import layers_of
from pipeline.envs.scores import GOES_ON_KEY, scored_episodes
from pipeline.envs.timestep import Episode, Timestep

DEFAULT_LIMIT = 27_000  # That of `eval.max_episode_steps`. Only this value gives way to an env's own longer limit.


def time_limits(env: object) -> list[int]:
    """List the time limits that an env and its wrappers declare."""
    layers = layers_of(env)
    limits = [each._max_episode_steps for each in layers if isinstance(each, gym.wrappers.TimeLimit)]
    if isinstance(layers[0], gym.vector.VectorEnv) and (spec := layers[0].spec) is not None:
        limits.append(spec.kwargs.get("max_episode_steps", spec.max_episode_steps) or 0)
    return [int(each) for each in limits if 0 < each < math.inf]


class EpisodeLimit:
    """Edits a manager's timesteps, so that it needs no wrapper and works for any kind of env.

    A vector env may be unable to reset one env alone. So after a cut, each env is left out of the timesteps from the
    end of its episode on, until all have got there and the manager resets them together.
    """

    def __init__(self, env_num: int, limit: int, *, is_chosen: bool) -> None:
        self._limit, self._is_notice_due = limit, not is_chosen and limit > DEFAULT_LIMIT
        self._totals, self._lengths = np.zeros(env_num), np.zeros(env_num, np.int64)
        self._is_waiting, self._has_cut = np.zeros(env_num, bool), False

    @property
    def needs_reset(self) -> bool:
        return self._has_cut and bool(self._is_waiting.all())

    def restart(self) -> None:
        self._totals[:] = self._lengths[:] = self._is_waiting[:] = self._has_cut = False

    def forget(self, env_ids: list[int]) -> None:
        """Note that these envs have lost their episodes."""
        self._totals[env_ids] = self._lengths[env_ids] = 0

    def applied(self, step: Timestep, rewards: np.ndarray) -> Timestep:
        """Return the timestep with overlong episodes truncated. `rewards` are those that count for a score."""
        self._totals[step.env_id] += rewards
        self._lengths[step.env_id] += 1
        if self._has_cut:
            step = _only_rows(step, np.flatnonzero(~self._is_waiting[step.env_id]))
        ended = [episode.env_id for episode in scored_episodes(step)]
        if ended:
            self.forget(ended)
        if self._is_notice_due and self._lengths.max() > DEFAULT_LIMIT:
            self._is_notice_due = False
            warnings.warn(
                f"An evaluation episode has passed {DEFAULT_LIMIT} steps, and goes on, as the env's own time limit is "
                f"{self._limit}. To cut it sooner, set eval.max_episode_steps.",
                stacklevel=1,
            )
        if (is_overlong := self._lengths[step.env_id] >= self._limit).any():
            step = self._cut(step, is_overlong)
            ended += step.env_id[is_overlong].tolist()
        if self._has_cut:
            self._is_waiting[ended] = True
        return step

    def _cut(self, step: Timestep, rows: np.ndarray) -> Timestep:
        warnings.warn(
            f"An evaluation episode was cut at {self._limit} steps, as the env has no time limit up to there. "
            "Give it one with env.max_episode_steps, or set eval.max_episode_steps.",
            stacklevel=1,
        )
        self._has_cut, env_ids = True, step.env_id[rows].tolist()
        cut = [Episode(each, float(self._totals[each]), int(self._lengths[each])) for each in env_ids]
        finished = sorted([*(each for each in step.finished if each.env_id not in env_ids), *cut])
        infos = [
            info | {GOES_ON_KEY: False} if is_cut and entry_of(info, GOES_ON_KEY) else info
            for info, is_cut in zip(step.info, rows, strict=True)
        ]
        flags = step.terminated, step.truncated | rows, step.done | rows
        return Timestep(step.env_id, step.obs, step.reward, *flags, infos, step.action, finished)


def _only_rows(step: Timestep, rows: np.ndarray) -> Timestep:
    env_ids, flags = step.env_id[rows], (step.terminated[rows], step.truncated[rows], step.done[rows])
    infos, finished = [step.info[row] for row in rows], [each for each in step.finished if each.env_id in env_ids]
    obs, action = trees.take(step.obs, rows), trees.take(step.action, rows)
    return Timestep(env_ids, obs, step.reward[rows], flags[0], flags[1], flags[2], infos, action, finished)
