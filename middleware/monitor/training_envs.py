"""Keeps track of the envs that a task trains on, for evaluation and for checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pipeline import UsageError, current_task
from pipeline.envs import EnvManager
from pipeline.envs.statistics import EnvStatistics, pooled
from pipeline.kernel.declarations import policy_of, walk
from pipeline.kernel.errors import log
from pipeline.policies.adapter import PolicyFactory, StandIn, adapt
from pipeline.policies.common.init_from import env_statistics_to_start_from
from pipeline.recipe_edits.supplies import training_envs
from pipeline.runs.checkpoints.encoding import encode
from pipeline.runs.env_record import COMPONENT, EnvRecord


def managers_of(policy: object) -> list[EnvManager]:
    """List the env managers that the task's middleware collect from with this policy, or else with any."""
    steps = [list(walk(step)) for step in current_task().middleware]
    own = [part for parts in steps if any(policy_of(each) is policy for each in parts) for part in parts]
    everything = [*(part for parts in steps for part in parts), *current_task().adopted]
    return (training_envs(own) if policy is not None else []) or training_envs(everything)


class TrainingEnvs:
    """A task shares one. It asks the envs of this node; on a node that runs none, it holds what others report."""

    def __init__(self) -> None:
        self._reports: dict[int, EnvRecord] = {}  # By the collector's rank.
        self._earlier: EnvRecord | None = None  # Serves until there are envs or reports.
        self._fixed: EnvRecord | None = None
        self._managers: dict[tuple[int, ...], list[EnvManager]] = {}
        self._has_warned = False

    def record(self, policy: object = None) -> EnvRecord:
        if self._fixed is not None:
            return self._fixed
        managers = self._managers_of(policy)
        if running := [each for each in managers if not each.closed]:
            return _combined([_record_of(each) for each in running])
        if self._reports:
            return _combined([report for _, report in sorted(self._reports.items())])
        if self._earlier is None:
            by_hand = bool(managers) and all(each.settings is None for each in managers)
            self._earlier = EnvRecord(statistics=_from_source_run(policy), by_hand=[] if by_hand else None)
        return self._earlier

    def _managers_of(self, policy: object) -> list[EnvManager]:
        """Look through the list only when it has changed, since a collector node reports in every iteration."""
        key = id(policy), *map(id, current_task().middleware), len(current_task().adopted)
        if key not in self._managers:
            self._managers[key] = managers_of(policy)
        return self._managers[key]

    def statistics(self, policy: object = None) -> EnvStatistics | None:
        return self.record(policy)["statistics"]

    def components(self, policy: object) -> dict[str, EnvRecord]:
        """Return what a checkpoint of this policy is to hold."""
        record = self.record(policy)
        try:
            encode(record["statistics"], {}, "the statistics of env.wrappers")
        except UsageError as error:
            if not self._has_warned:
                log.warning("%s They are left out of the checkpoints, so the stored policy will lack them.", error)
            record, self._has_warned = EnvRecord(statistics=None, by_hand=record["by_hand"]), True
        return {COMPONENT: record}

    def note_report(self, collector: int, record: EnvRecord) -> None:
        self._reports[collector] = record

    def assume(self, record: EnvRecord | None) -> None:
        """Go by this record, such as a checkpoint's or the leader's, until there are envs or new reports."""
        self._earlier, self._reports = record, {}

    def start_collecting_from(self, record: EnvRecord) -> None:
        """Have this node's envs go on from these statistics, unless they run already."""
        for manager in managers_of(None):
            if manager.closed:
                manager.use_statistics(record["statistics"], frozen=False)

    @contextmanager
    def fixed_at(self, record: EnvRecord) -> Iterator[None]:
        """Go by an earlier record in the block, in which a policy has the weights of that time."""
        self._fixed = record
        try:
            yield
        finally:
            self._fixed = None


def _record_of(manager: EnvManager) -> EnvRecord:
    statistics, settings = manager.statistics(), manager.settings
    if statistics is not None and settings is not None and not settings["per_env_kwargs"]:  # The envs are alike.
        statistics = EnvStatistics(envs=[pooled(statistics["envs"])], observation_steps=statistics["observation_steps"])
    return EnvRecord(statistics=statistics, by_hand=(manager.descriptions or []) if settings is None else None)


def _combined(records: Sequence[EnvRecord]) -> EnvRecord:
    """Pool the records of several managers: env by env if they have equally many, and else all in one."""
    found = [statistics for each in records if (statistics := each["statistics"]) is not None]
    if len(records) == 1 or not found:
        return records[0]
    rows = [each["envs"] for each in found]
    groups = zip(*rows, strict=True) if len(set(map(len, rows))) == 1 else [[env for row in rows for env in row]]
    statistics = EnvStatistics(envs=[pooled(each) for each in groups], observation_steps=found[0]["observation_steps"])
    return EnvRecord(statistics=statistics, by_hand=records[0]["by_hand"])


def _from_source_run(policy: object) -> EnvStatistics | None:
    candidates = [policy, *(policy_of(part) for step in current_task().middleware for part in walk(step))]
    for each in candidates:
        if each is not None and not isinstance(each, PolicyFactory | StandIn) and (cfg := adapt(each).cfg) is not None:
            return env_statistics_to_start_from(cfg)
    return None
