"""How envs are spread over worker processes, and the workers over CPUs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pipeline.kernel.errors import ConfigError
from pipeline.system.portability import CAN_PASS_DESCRIPTORS, allowed_cpus

# The CPUs of each worker, as a list or as a function of the worker's index.
Affinity = Sequence[Collection[int]] | Callable[[int], Collection[int]]


@dataclass
class WorkerPlan:
    """Checks the options for worker processes. `cpus` has an entry for each worker, empty if it is not pinned."""

    env_num: int
    envs_per_worker: int
    worker_affinity: Affinity | None = None
    init_fn: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        if not CAN_PASS_DESCRIPTORS:
            raise ConfigError(
                "env.type: worker processes need Linux or macOS. On Windows, use env.type=serial, env.type=async "
                "env.backend=threading, or env.type=vector env.kwargs.vectorization_mode=async; or run under WSL."
            )
        if self.envs_per_worker < 1:
            raise ConfigError(f"env.envs_per_worker: got {self.envs_per_worker}, but it must be at least 1.")
        workers = -(-self.env_num // self.envs_per_worker)
        self.cpus: list[Collection[int]] = [()] * workers
        if (affinity := self.worker_affinity) is None:
            return
        if (allowed := allowed_cpus()) is None:
            raise ConfigError("env.worker_affinity: this needs Linux. Leave it out.")
        self.cpus = [affinity(index) for index in range(workers)] if callable(affinity) else list(affinity)
        if len(self.cpus) != workers:
            raise ConfigError(
                f"env.worker_affinity: got {len(self.cpus)} sets of CPUs for {workers} workers. Give one set for "
                "each worker, or change env.envs_per_worker."
            )
        for cpus in self.cpus:
            if not (isinstance(cpus, Collection) and cpus and allowed.issuperset(cpus)):
                raise ConfigError(
                    f"env.worker_affinity: got {cpus}, but each entry lists some of the CPUs {sorted(allowed)}."
                )
