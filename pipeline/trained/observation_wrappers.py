"""Does to a trained policy's observations what training's wrappers did, from the first that has statistics on."""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.config.validated import Config
from pipeline.data import trees
from pipeline.data.spaces import Space, allocate, from_plain, from_tree, split_rows, write_row
from pipeline.envs.factory import env_builder, manager_kind
from pipeline.envs.layers import layers_of
from pipeline.envs.statistics import (
    EnvStatistics,
    ObservationStep,
    changes_observations,
    load_statistics,
    observation_steps,
    pooled,
)


class ObservationWrappers:
    """Converts rows from `space` to the policy's. If `obstacle` is set, it says why that can't be done.

    Gymnasium's `NormalizeObservation` is computed from the statistics alone. Any other wrapper takes `rebuild`.
    """

    def __init__(self, statistics: EnvStatistics, policys_space: Space) -> None:
        self._statistics, self._steps = pooled(statistics["envs"]), statistics["observation_steps"]
        self._policys_space = policys_space
        self._envs: list[Any] = []  # Those that `rebuild` has made: a single env, or one and a vector env around it.
        self._layers: list[Any] = []
        self.obstacle: str | None = None if self.is_plain else "rlpipe can't rebuild them"

    @property
    def names(self) -> str:
        return " and ".join(step["wrapper"] for step in self._steps)

    @property
    def is_plain(self) -> bool:
        """Whether all there is to do is Gymnasium's normalisation, by `mean` and `std`."""
        return len(self._steps) == 1 and None not in (self._steps[0]["epsilon"], self._steps[0]["space"])

    @property
    def space(self) -> Space:
        plain = self._steps[0]["space"]
        return self._policys_space if plain is None else from_plain(plain)

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self._moments["mean"])

    @property
    def std(self) -> np.ndarray:
        return np.asarray(np.sqrt(self._moments["var"] + self._steps[0]["epsilon"]))

    def __call__(self, obs: trees.Tree) -> trees.Tree:
        if self.is_plain:
            return ((obs - self.mean) / self.std).astype(np.float32)
        members = split_rows(self.space, obs)
        converted = allocate(self._policys_space, len(members))
        for row, member in enumerate(members):
            self._load()  # Each time, since a wrapper may have no way to be frozen.
            for layer in self._layers:
                member = _observed_through(layer, member)
            write_row(self._policys_space, converted, row, member)
        return converted

    def rebuild(self, cfg: Config) -> None:
        """Build one of the config's envs for a moment, and keep its wrappers."""
        builder, own_kwargs = env_builder(cfg, evaluation=True), cfg.env.per_env_kwargs[:1]
        is_vector = manager_kind(cfg.env) == "vector"
        if builder.kwargs.get("vectorization_mode") == "async":
            builder.kwargs.update(vectorization_mode="sync", vector_kwargs={})
        env: Any = builder.make_vector(1, own_kwargs) if is_vector else builder.make(next(iter(own_kwargs), {}))
        with closing(env):
            self._envs = [*(env.unwrapped.envs if isinstance(env.unwrapped, gym.vector.SyncVectorEnv) else ()), env]
        steps: list[ObservationStep] = [step for each in self._envs for step in observation_steps(each)]
        first = next((at for at, step in enumerate(steps) if step["has_statistics"]), len(steps))
        self._layers = [layer for each in self._envs for layer in layers_of(each) if changes_observations(layer)][
            first:
        ]
        if first == len(steps) or steps[first]["wrapper"] != self._steps[0]["wrapper"] or self._load():
            self.obstacle = "the config's env does not have them"
            return
        self._steps = steps[first:]
        kinds = (gym.ObservationWrapper, gym.vector.VectorObservationWrapper)
        # One with a step of its own, such as a frame stack, depends on the episode so far.
        stepping = [each for each in self._layers if all(type(each).step is not kind.step for kind in kinds)]
        if stepping and not self.is_plain:
            self.obstacle = f"{type(stepping[0]).__name__} works on steps, not on single observations"
        else:
            self.obstacle = None if self._steps[0]["space"] else "their observations have no fixed shape"

    @property
    def _moments(self) -> dict[str, Any]:
        own = next(each for each in self._statistics if each["wrapper"] == self._steps[0]["wrapper"])
        return dict(own["state"]["obs_rms"])

    def _load(self) -> list[Any]:
        """Load the statistics into the rebuilt wrappers, and return those that none has taken."""
        left = self._statistics
        for env in self._envs:
            left = load_statistics(left, True, env)
        return left


def _observed_through(layer: Any, member: Any) -> Any:
    if isinstance(layer, gym.ObservationWrapper):
        return layer.observation(member)
    given, space = layer.env.single_observation_space, layer.single_observation_space
    write_row(given, rows := allocate(given, 1), 0, member)
    write_row(space, converted := allocate(space, 1), slice(None), layer.observations(from_tree(given, rows)))
    return split_rows(space, converted)[0]
