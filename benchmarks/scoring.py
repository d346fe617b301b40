"""Trains and scores one seed through the command line, in a folder from which it can go on."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from pipeline import load_config

SCORING_SEED_OFFSET = 1_000
_ALWAYS = ("eval.every=0", "threads=1")
_running: set[subprocess.Popen[str]] = set()


class Scored(NamedTuple):
    run_dir: Path
    score: float
    seconds: float


def rlpipe(*arguments: str) -> str:
    command = [sys.executable, "-m", "pipeline", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        _running.add(process)
        output, errors = process.communicate()
        _running.discard(process)
    if process.returncode:
        raise click.ClickException(f"rlpipe {' '.join(arguments)} failed:\n{errors[-3000:]}")
    return output


def stop_running() -> None:
    """Each saves a checkpoint first."""
    for process in list(_running):
        process.terminate()


def folder_for(root: Path, config: str, overrides: Sequence[str]) -> Path:
    """Named after the settings too, so that the runs of an edited config are never taken for finished."""
    settings = json.dumps(load_config(config, [*_ALWAYS, *overrides, "run_dir=any"]), sort_keys=True)
    return root / f"{config}_{hashlib.sha256(settings.encode()).hexdigest()[:8]}"


def train_and_score(
    folder: Path, config: str, seed: int, overrides: Sequence[str], scored_with: Sequence[str] = ()
) -> Scored:
    """The final weights' mean greedy return over 100 episodes. Whatever has been done before is kept."""
    run_dir = folder / f"seed_{seed}"
    summary, score = run_dir / "summary.json", run_dir / "final_score.json"
    if not (run_dir / "config.json").exists():
        rlpipe("train", config, *_ALWAYS, *overrides, f"seed={seed}", f"run_dir={run_dir}")
    elif not summary.exists():
        rlpipe("resume", str(run_dir))
    if not (score.exists() and score.read_text().endswith("\n")):
        score.write_text(
            rlpipe(
                "eval", str(run_dir), *scored_with, "--episodes=100", f"--seed={SCORING_SEED_OFFSET + seed}", "--json"
            )
        )
    mean_return = json.loads(score.read_text().splitlines()[-1])["mean_return"]
    return Scored(run_dir, mean_return, json.loads(summary.read_text())["train_seconds"])
