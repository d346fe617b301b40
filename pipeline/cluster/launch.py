"""`rlpipe launch`: runs a config or a script as node 0, on the backend that starts the other nodes."""

import ast
import importlib
import importlib.util
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.cluster.backends.processes import ProcessBackend
from pipeline.cluster.links.leader import LeaderLink
from pipeline.cluster.plan import Backend, Job, Plan
from pipeline.cluster.program import Program
from pipeline.config.loading import cluster_settings, load_config
from pipeline.kernel.errors import ConfigError, TrainingError, UsageError
from pipeline.kernel.invocation import current_invocation, invoked
from pipeline.runs.entry_point import RecipeEntry, ScriptEntry
from pipeline.runs.json_files import read_json
from pipeline.runs.origin import Origin
from pipeline.runs.resume.restart import restarted
from pipeline.training import resume_run, run_entry_point, train

_SUBMITTED = {
    "ray": ("ray", "pipeline.cluster.backends.ray_actors"),
    "slurm": ("submitit", "pipeline.cluster.backends.slurm"),
}


def launch_job(job: Job) -> dict[str, Any] | None:
    """What summary.json holds, and the `run_dir`; or None for a script, and on the other ranks of a torch job."""
    plan, settings = job.plan, _settings_of(job)
    if job.arguments and not _is_script(job.source):
        raise UsageError(f"No such option: {job.arguments[0]}. See `rlpipe launch --help`.")
    if plan.address is not None and plan.backend not in ("ray", "torch"):
        raise UsageError(f"--address: the {plan.backend} backend has no use for one. It is for ray and torch.")
    if plan.backend in _SUBMITTED:
        package, module = _SUBMITTED[plan.backend]
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"The {plan.backend} backend needs an extra: pip install 'rlpipe[{plan.backend}]'")
        return importlib.import_module(module).submit(job, settings, lead)  # type: ignore[no-any-return]
    if plan.backend == "process":
        return lead(job, ProcessBackend())
    from pipeline.cluster.backends import torch_distributed

    if "RANK" not in os.environ:
        if plan.address is not None:
            raise UsageError("--address: start this command once for each node, with RANK set, or use torchrun.")
        return lead(job, torch_distributed.GlooBackend.on_this_machine(plan.size))
    store, host, rank = torch_distributed.meet_ranks(plan)
    if rank == 0:
        return lead(job, torch_distributed.GlooBackend(store, host, plan.size))
    torch_distributed.serve_as_rank(store, host, rank, plan.size)
    return None


def resume_job(run_dir: str, overrides: Sequence[str], address: str | None = None) -> dict[str, Any] | None:
    """With the roles and the backend that it was launched with, if it was."""
    plan = Origin.read(Path(run_dir).expanduser()).plan
    if plan is None:
        if address is not None:
            raise UsageError(f"--address: {run_dir} was not launched, so it runs in one process.")
        summary = resume_run(run_dir, overrides)
        return summary and summary | {"run_dir": run_dir}
    return launch_job(
        Job(run_dir, tuple(overrides), replace(Plan(**plan), address=address or plan["address"]), resumes=True)
    )


def lead(job: Job, backend: Backend) -> dict[str, Any] | None:
    with closing(LeaderLink(job.plan, backend, _settings_of(job))) as chief:
        try:
            with invoked(router=job.plan.router(0, chief), replay=job.plan.replay_access(0), is_command=True):
                summary = _run(job, chief)
            chief.wait_for_nodes()
        except Exception as error:
            if not isinstance(error, UsageError | TrainingError):
                error.add_note("Raised on the learner (node 0).")
            raise
    return summary


def _run(job: Job, chief: LeaderLink) -> dict[str, Any] | None:
    if job.resumes:
        with restarted(job.source, job.overrides) as entry:
            chief.program = Program(entry)
            summary = run_entry_point(entry)
        return summary and summary | {"run_dir": job.source}
    if not _is_script(job.source):
        cfg = load_config(job.source, job.overrides)
        chief.program = Program(RecipeEntry(cfg, current_invocation().config_loads[-1].file))
        return train(cfg) | {"run_dir": cfg.run_dir}
    chief.program = Program(ScriptEntry(str(Path(job.source).resolve()), arguments=job.arguments))
    with invoked(overrides=job.overrides) as invocation:
        run_entry_point(chief.program.entry)
    if not chief.has_run:
        raise UsageError(f"{job.source} ran no task. A script calls task.run, and a config defines `config`.")
    if not invocation.config_loads and (unused := [each for each in job.overrides if not each.startswith("cluster.")]):
        raise ConfigError(f"{unused[0]} had no effect, because {job.source} does not call load_config.")
    return None


def _settings_of(job: Job) -> Any:
    """The `cluster` section, as far as it is known before anything runs. Bad input is refused here."""
    if job.resumes:
        origin, stored = Origin.read(path := Path(job.source).expanduser()), read_json(path / "config.json")
        return cluster_settings(job.overrides, (stored or origin.config or {}).get("cluster", origin.cluster))
    return cluster_settings(job.overrides) if _is_script(job.source) else load_config(job.source, job.overrides).cluster


def _is_script(source: str) -> bool:
    """A config is a file that defines `config` and runs no task."""
    try:
        nodes = list(ast.walk(ast.parse(Path(source).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return False  # `load_config` says what is wrong.
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return "config" not in names or any(call.endswith((".run", ".start")) and "task" in call.lower() for call in calls)
