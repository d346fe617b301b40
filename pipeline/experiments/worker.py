"""The process that trains one seed of a set, or goes on with it, and then scores it."""

import json
import os
import sys
from pathlib import Path

from pipeline.experiments.experiment import Experiment
from pipeline.experiments.set_folder import SetFolder
from pipeline.kernel import startup
from pipeline.kernel.errors import TrainingError, UsageError, error_text
from pipeline.kernel.invocation import ConfigLoad, Progress, current_invocation, invoked

STATUS_MARK = "\x1estatus "  # Sets a status apart from whatever else the run prints.


def _report(status: Progress) -> None:
    os.write(2, f"{STATUS_MARK}{json.dumps(status)}\n".encode())


def _train_and_score(folder: SetFolder, seed: int) -> None:
    from pipeline.trained.run_evaluation import score_run
    from pipeline.training import resume_run, train

    experiment = Experiment.read(folder.path)
    cfg = experiment.config_of(seed)
    folder.check()  # The command checks too, but it may have been suspended.
    if (experiment.run_dir(seed) / "config.json").exists():
        overrides = list(experiment.overrides)
        if any(each.lstrip().startswith("log") for each in overrides):  # With the seed's own name and group.
            overrides.append(f"log.wandb={cfg.log.wandb!r}")
        resume_run(cfg.run_dir, overrides)
    else:
        experiment.run_config_file()
        # So that it can be resumed alone too.
        current_invocation().config_loads.append(ConfigLoad(0, experiment.config_file, cfg, cfg))
        train(cfg)
    returns = [] if cfg.env.id is None else score_run(cfg.run_dir, cfg.eval.episodes, 0, trust=True)
    folder.check()
    experiment.write_score(seed, returns)


def main(path: str, identity: str, seed: int) -> None:
    startup.begin()
    try:
        with invoked(is_command=True, report_progress=_report):
            _train_and_score(SetFolder(Path(path), identity), seed)
    except (UsageError, TrainingError) as error:
        sys.exit(error_text(error))
