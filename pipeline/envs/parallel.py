"""Envs stepped in lockstep by worker processes."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from pipeline.envs.backends.processes import Affinity, ProcessBackend, WorkerPlan
from pipeline.envs.manager import ManagerOptions
from pipeline.envs.pool import EnvPool
from pipeline.envs.service import EnvFactory


class ParallelEnvManager(EnvPool):
    """Observations come back through shared memory. By default there is a worker for each core."""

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
        if envs_per_worker is None:
            workers = len(worker_affinity) if isinstance(worker_affinity, Sequence) else _cores()
            envs_per_worker = -(-self.env_num // max(1, workers))
        self._plan = WorkerPlan(self.env_num, envs_per_worker, worker_affinity, init_fn)

    def _make_backend(self) -> ProcessBackend:
        return ProcessBackend(self._limits, self._plan, in_lockstep=True)

    def _launch(self) -> None:
        super()._launch()
        self._backend.share(self.observation_space)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
