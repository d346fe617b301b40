"""A manager's side of its wrappers' statistics: what it has last read of them, and what it is to load."""

from collections.abc import Callable, Sequence
from typing import Any

from pipeline.envs.statistics import EnvStatistics, WrapperStatistics, observation_steps, pooled, read_statistics
from pipeline.kernel.errors import log

ReadLayers = Callable[[Callable[[object], list[Any]]], list[list[Any]]]
LoadStatistics = Callable[[Sequence[list[WrapperStatistics]], bool], list[WrapperStatistics]]


class StatisticsExchange:
    """`latest` is what was last read or given. An env that is rebuilt after a fault gets that."""

    def __init__(self, env_num: int, read_layers: ReadLayers, load: LoadStatistics) -> None:
        self._env_num, self._read_layers, self._load = env_num, read_layers, load
        self.latest: EnvStatistics | None = None
        self.are_frozen = False
        self._source: Callable[[], EnvStatistics | None] | None = None
        self._is_due = self._has_none = self._has_warned = False

    def read(self) -> EnvStatistics | None:
        if self._has_none:
            return None
        envs = self._read_layers(read_statistics)
        if not any(envs):
            self.latest, self._has_none = None, True
            return None
        steps = self._read_layers(observation_steps)[0]
        first = next((at for at, step in enumerate(steps) if step["has_statistics"]), len(steps))
        self.latest = EnvStatistics(envs=envs, observation_steps=steps[first:])
        return self.latest

    def use(self, statistics: EnvStatistics | Callable[[], EnvStatistics | None] | None, frozen: bool) -> None:
        self.are_frozen = frozen
        if callable(statistics):
            self._source = statistics
        else:
            self._source, self.latest, self._is_due = None, statistics, True

    def load(self) -> None:
        """Load what is to be used into the open envs. Statistics that go on from there are loaded only once."""
        if self._source is not None:
            self.latest = self._source()
        if self._is_due or self.are_frozen or self._source is not None:
            self._is_due = False
            self.reload()

    def reload(self) -> None:
        if self.latest is not None and (left := self._load(self._per_env(self.latest), self.are_frozen)):
            self._warn_of(left)

    def of_env(self, env_id: int) -> list[WrapperStatistics]:
        per_env = [[]] if self.latest is None else self._per_env(self.latest)
        return per_env[env_id % len(per_env)]

    def _per_env(self, statistics: EnvStatistics) -> list[list[WrapperStatistics]]:
        envs = statistics["envs"]
        return envs if len(envs) == self._env_num else [pooled(envs)]

    def _warn_of(self, left: list[WrapperStatistics]) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The policy was trained on envs with the statistics of %s, but these envs have no such wrapper, so "
                "their observations or rewards are on another scale. Give them the same env.wrappers.",
                " and ".join(dict.fromkeys(each["wrapper"] for each in left)),
            )
