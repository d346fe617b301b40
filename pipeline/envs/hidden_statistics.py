"""Warns of an observation wrapper that keeps running statistics in a form that evaluation can't be given."""

import warnings
from collections import defaultdict
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.layers import layers_of
from pipeline.envs.statistics import has_statistics

_FEWEST_EPISODES, _MOST_EPISODES = 4, 16
_SHARE_PER_EPISODE = 0.025  # The more episodes there are, the less clear the evidence of each need be.

_Floats = dict[tuple[str, str], np.ndarray]  # By the wrapper's class and the attribute.


class HiddenStatisticsWatch:
    """Resets an env, and in its first episodes, compares how far they and the resets move the wrappers' floats.

    A reset moves a frame stack or a clock about as far as the episode did, but hardly moves a running statistic.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._wrappers = [
            each for each in layers_of(env) if isinstance(each, gym.ObservationWrapper) and not has_statistics(each)
        ]
        self._at_start: _Floats | None = None
        self._episodes = 0
        self._by_episodes: dict[tuple[str, str], float] = defaultdict(float)
        self._by_resets: dict[tuple[str, str], float] = defaultdict(float)

    def reset_env(self, **kwargs: Any) -> Any:
        if not self._wrappers:
            return self._env.reset(**kwargs)
        at_start, at_end = self._at_start, self._floats()
        result = self._env.reset(**kwargs)
        self._at_start = self._floats()
        if at_start is not None:
            self._compare(at_start, at_end, self._at_start)
        return result

    def _floats(self) -> _Floats:
        found = {}
        for wrapper in self._wrappers:
            for name, value in vars(wrapper).items():
                if name == "env" or isinstance(value, gym.Env | gym.Space | type):
                    continue
                inner = value if type(value) is dict else getattr(value, "__dict__", {})
                for path, each in [(name, value), *((f"{name}.{key}", each) for key, each in inner.items())]:
                    if isinstance(each, float | np.floating | np.ndarray) and np.asarray(each).dtype.kind == "f":
                        found[type(wrapper).__name__, path] = np.array(each, np.float64)
        return {key: each for key, each in found.items() if np.isfinite(each).all()}

    def _compare(self, at_start: _Floats, at_end: _Floats, after_reset: _Floats) -> None:
        self._episodes += 1
        for key in at_start.keys() & at_end.keys() & after_reset.keys():
            if at_start[key].shape == at_end[key].shape == after_reset[key].shape:
                self._by_episodes[key] += np.abs(at_end[key] - at_start[key]).sum()
                self._by_resets[key] += np.abs(after_reset[key] - at_end[key]).sum()
        share = _SHARE_PER_EPISODE * self._episodes if self._episodes >= _FEWEST_EPISODES else 0
        lasting = {key[0] for key, moved in self._by_episodes.items() if self._by_resets[key] < share * moved}
        if lasting or self._episodes == _MOST_EPISODES:
            self._wrappers, self._at_start = [], None
        for name in sorted(lasting):
            warnings.warn(
                f"{name} keeps numbers that go on changing from one episode to the next. If they are statistics, "
                "evaluation and the stored policy lack them, and act on another scale. To pass them on, name them "
                "mean, var and count, or give the wrapper state_dict() and load_state_dict(state).",
                stacklevel=1,
            )
