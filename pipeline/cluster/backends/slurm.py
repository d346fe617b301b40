"""The `slurm` backend: the `torch` backend as a submitit job, which is requeued and resumed when pre-empted."""

import os
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit

from pipeline.cluster.backends.outcome import Outcome
from pipeline.cluster.backends.torch_distributed import GlooBackend, serve_as_rank
from pipeline.cluster.links.leader import LeaderLink
from pipeline.cluster.plan import Backend, Job
from pipeline.cluster.process_groups import host_store, reach_store
from pipeline.kernel.errors import ConfigError, TrainingError
from pipeline.kernel.invocation import current_invocation


class _Requeueable(GlooBackend):
    marker: Path

    def run_opened(self, path: str) -> None:
        self.marker.write_text(path)


@dataclass
class _Rank:
    job: Job
    folder: Path
    lead: Callable[[Job, Backend], Any]

    def __call__(self) -> Outcome | None:
        env, size = submitit.JobEnvironment(), self.job.plan.size
        is_local = env.name() == "local"
        host, port = (
            Backend.host if is_local else env.hostnames[0],
            20_000 + sum(self.folder.name.encode()) * 7 % 10_000,
        )
        os.chdir(self.job.working_dir)
        if env.global_rank:
            serve_as_rank(reach_store(host, port, size), host, env.global_rank, size)
            return None
        backend = _Requeueable(host_store(host, size, port), host, size)
        backend.marker = marker = self.folder / "run_dir"
        job = replace(self.job, source=marker.read_text(), overrides=(), resumes=True) if marker.exists() else self.job
        warnings: list[int] = []

        def save_first(number: int, frame: Any) -> None:
            warnings.append(number)
            if isinstance(link := current_invocation().router.link, LeaderLink):
                link.signal = signal.SIGTERM

        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and the saver should have it.
        requeue: Any = signal.signal(signal.SIGUSR2, save_first)
        outcome = Outcome.of(lambda: self.lead(job, backend))
        if warnings and outcome.exit_code:
            requeue(warnings[0], None)
        return outcome

    def checkpoint(self) -> Any:
        return submitit.helpers.DelayedSubmission(self)


def python_command() -> str:
    """submitit adds `-m`, with which a user's pipeline.py or middleware.py would hide ours, unless `-P` is given."""
    is_in_checkout = Path(__file__).resolve().parents[2] == Path.cwd()  # Which may not be installed.
    return shlex.join([sys.executable] if is_in_checkout else [sys.executable, "-P"])


def submit(job: Job, settings: Any, lead: Callable[[Job, Backend], Any]) -> Any:
    """Waits for the job. Ctrl-C stops waiting, and leaves it running."""
    parameters, size = dict(settings.slurm), job.plan.size
    folder = Path("runs", "slurm", f"{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(3)}").resolve()
    kind = parameters.pop("executor", "slurm")
    nodes = parameters.setdefault("nodes", 1 if kind == "local" else size)
    if size % nodes:
        raise ConfigError(f"cluster.slurm.nodes: {size} ranks can't be spread evenly over {nodes} machines.")
    try:
        python = python_command()
        executor = submitit.AutoExecutor(
            folder, cluster=kind, slurm_max_num_timeout=100, slurm_python=python, local_python=python
        )
        executor.update_parameters(**{"name": "rlpipe", "timeout_min": 240, **parameters}, tasks_per_node=size // nodes)
    except (RuntimeError, ValueError, NameError, AssertionError) as error:
        raise ConfigError(
            f"cluster.slurm: {error} To try it without SLURM, set cluster.slurm.executor=local."
        ) from None
    submitted = executor.submit(_Rank(job, folder, lead))
    print(f"Submitted job {submitted.job_id}. Its logs are in {folder}.", file=sys.stderr)
    first = submitted.task(0)
    try:
        outcome: Any = first.result()
    except submitit.core.utils.UncompletedJobError as error:
        raise TrainingError(f"The learner (rank 0) did not finish. See the logs in {folder}.\n{error}") from None
    return outcome.result()
