"""`rlpipe train --seeds`, and `rlpipe resume` for such a set."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from pipeline.config.loading import load_config
from pipeline.config.validated import Config, buffers_of
from pipeline.experiments.experiment import Experiment, parse_seeds
from pipeline.experiments.parallelism import runs_that_fit
from pipeline.experiments.results import in_words, results_of
from pipeline.experiments.seed_processes import SeedProcesses
from pipeline.experiments.set_folder import SetFolder
from pipeline.kernel import startup
from pipeline.kernel.errors import ConfigError, TrainingError, log
from pipeline.kernel.invocation import current_invocation
from pipeline.runs.checkpoints.numbered import list_checkpoints
from pipeline.runs.env_registration import registration_of
from pipeline.runs.json_files import as_read_back, as_stored, write_json
from pipeline.runs.resume.config_changes import changed_keys
from pipeline.runs.stop_signals import Stopped
from pipeline.system.imports import make_importable
from pipeline.system.portability import claim_folder, quote_for_shell
from pipeline.system.threads import usable_cores
from pipeline.training import composed


def train_seeds(source: str, overrides: Sequence[str], seeds: str, jobs: int | None) -> None:
    chosen = parse_seeds(seeds)
    if any(each.partition("=")[0].strip() == "seed" for each in overrides):
        raise ConfigError("seed: --seeds gives each run its seed. Leave out one of the two.")
    if len(chosen) == 1 and chosen[0] > 1:
        log.warning("--seeds %d is that one seed. For %d seeds, write 0-%d.", chosen[0], chosen[0], chosen[0] - 1)
    cfg = load_config(source, overrides)
    path = Path(cfg.run_dir).resolve()
    config_file = current_invocation().config_loads[-1].file
    experiment = Experiment(
        path, chosen, as_read_back(cfg), config_file, os.getcwd(), jobs, env_registration=registration_of(cfg)
    )
    _refuse_if_used(path)
    _check(experiment)
    with _claimed(path) as folder:
        _refuse_if_used(path)  # By one that started at the same moment.
        _run(experiment, folder)


def resume_seeds(run_dir: str, overrides: Sequence[str]) -> None:
    with _claimed(path := Path(run_dir).expanduser().resolve()) as folder:
        experiment = Experiment.read(path)
        before = experiment.overridden()
        experiment.overrides += overrides
        _check_changes(experiment, before)
        make_importable(os.getcwd())
        with chdir(experiment.working_dir if os.path.isdir(experiment.working_dir) else os.getcwd()):
            if any(experiment.returns_of(seed) is None for seed in experiment.seeds):
                experiment.run_config_file()
                _check(experiment)
            _run(experiment, folder)


def _run(experiment: Experiment, folder: SetFolder) -> None:
    cfg, path = experiment.overridden(), experiment.path
    with _writing(folder):
        experiment.write()
        (path / "results.json").unlink(missing_ok=True)
    seeds = [seed for seed in experiment.seeds if experiment.returns_of(seed) is None]
    jobs = min(experiment.jobs or runs_that_fit(cfg, usable_cores()), len(seeds)) if seeds else 0
    if seeds:
        print(f"Training {len(seeds)} of {len(experiment.seeds)} seeds, {jobs} at a time.", file=sys.stderr)
    processes = SeedProcesses(experiment, folder, seeds, jobs, cfg.log.progress)
    startup.end()
    processes.run()
    if processes.signal is not None:
        print(f"To go on with all seeds:\n  {_resume_command(path)}", file=sys.stderr)
        raise Stopped.by(processes.signal)
    results = results_of(experiment, processes.failures)
    print(f"{in_words(results)}\nRun directory: {path}")
    with _writing(folder):
        write_json(path / "results.json", results)
    if processes.failures:
        raise TrainingError(
            f"{len(processes.failures)} of {len(experiment.seeds)} seeds failed, for the reasons above. "
            f"To try those again: {_resume_command(path)}"
        )


def _check(experiment: Experiment) -> None:
    """Check the config and its wiring, so that a mistake is reported once and not by every seed."""
    cfg = experiment.config_of(experiment.seeds[0])
    if any(buffer.storage.get("path") for buffer in buffers_of(cfg)):
        raise ConfigError("replay.storage.path: all seeds would write to the same place. Leave it out.")
    if cfg.log.wandb is not None and (cfg.log.wandb.get("id") or "WANDB_RUN_ID" in os.environ):
        raise ConfigError("log.wandb.id: each seed needs a run of its own. Leave it out, and WANDB_RUN_ID too.")
    with composed(cfg) as task:
        task.check()


def _check_changes(experiment: Experiment, before: Config) -> None:
    cfg = experiment.overridden()
    if cfg.run_dir != before.run_dir:
        raise ConfigError("run_dir: a set goes on in its own folder. Copy or move that, and resume it there.")
    if "max_env_step" in changed_keys(as_stored(before), cfg):
        saved = [
            each for seed in experiment.seeds for each in list_checkpoints(experiment.run_dir(seed) / "checkpoints")
        ]
        if cfg.max_env_step < (steps := max((int(each.name.rpartition("_")[2]) for each in saved), default=0)):
            raise ConfigError(f"max_env_step: a seed has taken {steps:,} steps already. Give it that many or more.")


def _refuse_if_used(path: Path) -> None:
    if (path / "experiment.json").exists() or (path / "config.json").exists():
        raise ConfigError(
            f"run_dir: {path} already holds a run. Choose another run_dir, leave it out for a new one, "
            f"or go on with that run: {_resume_command(path)}"
        )
    if other := next(path.glob("seed_*/config.json"), None):
        raise ConfigError(f"run_dir: {other.parent} already holds a run. Choose another run_dir, or leave it out.")


@contextmanager
def _claimed(path: Path) -> Iterator[SetFolder]:
    """Where folders can't be locked, each seed's own lock still guards its files."""
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            is_free = stack.enter_context(claim_folder(path))
        except OSError as error:
            raise ConfigError(f"run_dir: can't write to {path}: {error.strerror}. Choose another run_dir.") from error
        if not is_free:
            raise ConfigError(f"run_dir: another process is writing to {path}. Stop it first.")
        yield SetFolder.at(path)


@contextmanager
def _writing(folder: SetFolder) -> Iterator[None]:
    folder.check()
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Can't write to {folder.path}: {error.strerror}. Make room or allow it, and try again."
        ) from error


def _resume_command(path: Path) -> str:
    return f"rlpipe resume {quote_for_shell(str(path))}"
