"""Envs stepped in lockstep by worker processes."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from pipeline.data.spaces import conform
from pipeline.data.trees import Tree
from pipeline.envs.manager import ManagerOptions, Ready, Timestep
from pipeline.envs.managers.pool import EnvPool
from pipeline.envs.workers.processes import Affinity, ProcessBackend, WorkerPlan
from pipeline.envs.workers.service import EnvFactory
from pipeline.system.threads import usable_cores


class ParallelEnvManager(EnvPool):
    """Observations come back through shared memory. By default there is a worker on each core."""

    def __init__(
        self,
        env_fns: Sequence[EnvFactory],
        *,
        envs_per_worker: int | None = None,
        worker_affinity: Affinity | None = None,
        init_fn: Callable[[], Any] | None = None,
        **options: Unpack[ManagerOptions],
    ) -> None:
        super().__init__(env_fns, **options)
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        if envs_per_worker is None:
            workers = len(worker_affinity) if isinstance(worker_affinity, Sequence) else usable_cores()
            envs_per_worker = -(-self.env_num // max(1, workers))
        if worker_affinity is None and -(-self.env_num // max(1, envs_per_worker)) == len(cpus):
            # The scheduler tends to wake two of them on one core while this process still runs on the other.
            worker_affinity = [[cpu] for cpu in cpus]
        self._plan = WorkerPlan(self.env_num, envs_per_worker, worker_affinity, init_fn)

    def _make_backend(self) -> ProcessBackend:
        return ProcessBackend(self._limits, self._plan, in_lockstep=True)

    def _launch(self) -> None:
        super()._launch()
        self._backend.share(self.observation_space, self.action_space)

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        if self._revived or not self._backend.can_step_all():
            return super()._step(ready, actions)
        action = conform(self.action_space, actions, self.env_num)
        if (plain := self._backend.step_all(action)) is None:
            self._in_flight.update(range(self.env_num))
            return self._settle(list(self._replies_of(range(self.env_num)).values()), action)
        (obs, reward, infos), flags = plain, self._all_false
        return Timestep(self._ids, obs, reward, flags, flags, flags, infos, action, ()), Ready(self._ids, obs, flags)
