"""The process that trains one seed of a set, or goes on with it, and then scores it."""

import json
import os
import sys
from pathlib import Path

from pipeline import TrainingError, UsageError
from pipeline.config.launcher import Loaded, launcher
from pipeline.config.loading import run_for_its_effects
from pipeline.envs.workers.process_main import die_with_parent
from pipeline.experiments.experiment import Experiment
from pipeline.kernel import startup
from pipeline.kernel.errors import error_text
from pipeline.runs.loggers.progress import Progress
from pipeline.runs.supervision import supervisor

STATUS_MARK = "\x1estatus "  # Sets a status apart from whatever else the run prints.


def _report(status: Progress) -> None:
    os.write(2, f"{STATUS_MARK}{json.dumps(status)}\n".encode())


def _train_and_score(experiment: Experiment, seed: int) -> None:
    from pipeline.runs.resume.restart import resume_run
    from pipeline.trained.scoring import score_run
    from pipeline.training import train

    cfg, launcher.is_cli = experiment.config_of(seed), True
    if (experiment.run_dir(seed) / "config.json").exists():
        overrides = list(experiment.overrides)
        if any(each.lstrip().startswith("log") for each in overrides):  # With the seed's own name and group.
            overrides.append(f"log.wandb={cfg.log.wandb!r}")
        resume_run(cfg.run_dir, overrides)
    else:
        if experiment.config_file is not None:
            run_for_its_effects(Path(experiment.config_file))
        launcher.loaded.append(Loaded(0, experiment.config_file, cfg, cfg))  # So that it can be resumed alone too.
        train(cfg)
    experiment.write_score(seed, score_run(cfg.run_dir, cfg.eval.episodes, 0))


def _main(lifeline: int, path: Path, seed: int) -> None:
    os.set_inheritable(lifeline, False)
    die_with_parent(lifeline)
    startup.begin()
    supervisor.report = _report
    try:
        _train_and_score(Experiment.read(path), seed)
    except (UsageError, TrainingError) as error:
        sys.exit(error_text(error))


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
