"""What an env manager returns: the results of a step, and the observations that await actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.trees import Tree

LONGEST_EPISODE = 2**20  # In steps, for middleware that hold an episode until it has ended.


class Episode(NamedTuple):
    env_id: int
    total_reward: float
    length: int


@dataclass(slots=True)
class Timestep:
    """One step of several envs, a row each. Where an episode ended, `obs` is its final observation."""

    env_id: np.ndarray
    obs: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray
    info: Sequence[Any]
    action: Tree  # As the envs got it, in the action space's dtypes.
    finished: Sequence[Episode]


@dataclass(slots=True)
class Ready:
    """The envs that wait for an action, a row each. `first` marks an episode's first observation."""

    env_id: np.ndarray
    obs: Tree
    first: np.ndarray
