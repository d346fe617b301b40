"""Lets a policy that has learned from float32 observations, as in a dataset, play an env that gives other floats."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space, allocate
from pipeline.envs.manager import EnvManager
from pipeline.envs.timestep import Ready, Timestep


def with_floats_of(space: Space, env: EnvManager) -> EnvManager:
    """Return the open env manager with float32 observations wherever this space has them."""
    wanted = dict(trees.leaves(allocate(space, 0)))
    given = trees.leaves(allocate(env.observation_space, 0))
    paths = {path for path, leaf in given if path in wanted and leaf.dtype != np.float32 == wanted[path].dtype}
    return cast(EnvManager, _Casting(env, paths)) if paths else env  # It forwards whatever it does not define.


class _Casting:
    def __init__(self, env: EnvManager, paths: set[str]) -> None:
        self._env, self._paths = env, paths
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
        return trees.map_with_paths(lambda path, leaf: leaf.astype(np.float32) if path in self._paths else leaf, obs)
