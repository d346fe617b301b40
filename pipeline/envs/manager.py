"""The interface that every env manager has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.envs.spaces import Space, check_supported
from pipeline.errors import UsageError
from pipeline.task import current_task
from pipeline.trees import Tree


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
    info: Sequence[dict[str, Any]]
    action: Tree  # As the envs got it, in the action space's dtypes.
    finished: Sequence[Episode]


@dataclass(slots=True)
class Ready:
    """The envs that wait for an action, a row each. `first` marks an episode's first observation."""

    env_id: np.ndarray
    obs: Tree
    first: np.ndarray


class EnvManager(ABC):
    """Steps `env_num` envs, and resets each in the step that ends its episode.

    Envs are built on first use. Arrays that were handed out are never written again.
    """

    def __init__(self, env_num: int) -> None:
        if env_num < 1:
            raise UsageError("An env manager needs at least one env.")
        self.env_num = env_num
        self._ready: Ready | None = None
        self._known_spaces: tuple[Space, Space] | None = None
        self._seeds: list[int | None] = [None] * env_num

    @property
    def observation_space(self) -> Space:
        return self._spaces()[0]

    @property
    def action_space(self) -> Space:
        return self._spaces()[1]

    @property
    def closed(self) -> bool:
        """True until the envs are launched, and after `close`."""
        return self._ready is None

    @property
    def ready(self) -> Ready:
        if self._ready is None:
            self.launch()
        assert self._ready is not None
        return self._ready

    @property
    def ready_obs(self) -> Tree:
        """The observations that the next `step` answers."""
        return self.ready.obs

    def seed(self, seed: int | Sequence[int]) -> None:
        """Seed each env's next reset: env i with `seed + i`, or with the i-th of a list."""
        seeds = [seed + index for index in range(self.env_num)] if isinstance(seed, int | np.integer) else seed
        if len(seeds) != self.env_num:
            raise UsageError(f"Got {len(seeds)} seeds for {self.env_num} envs. Pass one int, or one for each env.")
        self._seeds = [int(each) for each in seeds]

    def launch(self) -> None:
        """Build and reset the envs, unless they run already. The current task will close them."""
        if self._ready is not None:
            return
        if (task := current_task()).running:
            task.defer(self.close)
        try:
            self._launch()
            self._ready = self._reset()
        except BaseException:
            self._close()
            raise

    def reset(self) -> None:
        """Start a new episode in every env."""
        if self._ready is None:
            self.launch()
        else:
            self._ready = self._reset()

    def step(self, actions: Tree) -> Timestep:
        """Step the ready envs, with one row of `actions` each."""
        timestep, self._ready = self._step(self._ready or self.ready, actions)
        return timestep

    def close(self) -> None:
        self._ready = None
        self._close()

    def _spaces(self) -> tuple[Space, Space]:
        if self._known_spaces is None:
            spaces = self._read_spaces()
            for space in spaces:
                check_supported(space)
            self._known_spaces = spaces
        return self._known_spaces

    def _take_seed(self, index: int) -> int | None:
        seed, self._seeds[index] = self._seeds[index], None
        return seed

    @abstractmethod
    def _read_spaces(self) -> tuple[Space, Space]:
        """One env's observation and action spaces. Leaves no env running that was not."""

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def _reset(self) -> Ready: ...

    @abstractmethod
    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]: ...

    @abstractmethod
    def _close(self) -> None:
        """Release whatever is held. May be called at any time, and more than once."""
