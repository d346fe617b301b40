"""Lets a policy that has learned from float32 observations, as in a dataset, play an env that gives other numbers."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space, allocate
from pipeline.envs.manager import EnvManager
from pipeline.envs.timestep import Ready, Timestep


def with_floats_of(space: Space, env: EnvManager) -> EnvManager:
    """Return the open env manager with float32 observations wherever this space has them, in its shapes."""
    wanted = dict(trees.leaves(allocate(space, 0)))
    given = trees.leaves(allocate(env.observation_space, 0))
    shapes = {
        path: wanted[path].shape[1:]
        for path, leaf in given
        if path in wanted and leaf.dtype != np.float32 == wanted[path].dtype
    }
    return cast(EnvManager, _Casting(env, shapes)) if shapes else env  # It forwards whatever it does not define.


class _Casting:
    def __init__(self, env: EnvManager, shapes: dict[str, tuple[int, ...]]) -> None:
        self._env, self._shapes = env, shapes
        self._raw: Ready | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @property
    def ready(self) -> Ready:
        if (raw := self._env.ready) is not self._raw:  # A frame stack tells a new step by a new object.
            self._raw, self._ready = raw, replace(raw, obs=self._cast(raw.obs))
        return self._ready

    def step(self, actions: trees.Tree) -> Timestep:
        step = self._env.step(actions)
        return replace(step, obs=self._cast(step.obs))

    def _cast(self, obs: trees.Tree) -> trees.Tree:
        def as_floats(path: str, leaf: np.ndarray) -> np.ndarray:
            return leaf.astype(np.float32).reshape(len(leaf), *self._shapes[path]) if path in self._shapes else leaf

        return trees.map_with_paths(as_floats, obs)
