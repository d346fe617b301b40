"""Sorts runs into a panel for each env and a group for each config, and labels the groups by their differences."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pipeline.data import trees
from pipeline.kernel.errors import log
from pipeline.plots.logged_runs import LoggedRun

# These say where, how fast and how long a run goes and what it records, but not what it learns.
_INCIDENTAL = (
    *("seed", "run_dir", "max_env_step", "device", "threads", "fused", "profile", "eval", "checkpoint", "log"),
    *("env.step_timeout", "env.start_timeout", "env.worker_affinity", "replay.storage.path"),
    *("cluster.timeout", "cluster.cpus", "cluster.gpus", "cluster.slurm"),
)
Settings = dict[str, Any]


def grouped(logged: Sequence[LoggedRun]) -> dict[str, dict[str, list[LoggedRun]]]:
    """Group the runs by env, and within each env by their label."""
    panels: dict[str, list[tuple[Settings, list[LoggedRun]]]] = defaultdict(list)
    for run in logged:
        settings = _settings(run)
        groups = panels[str(settings.pop("env.id", None) or settings.get("dataset") or "unnamed env")]
        if (runs := next((runs for other, runs in groups if other == settings), None)) is None:
            groups.append((settings, runs := []))
        _add(run, runs)
    labelled: dict[str, dict[str, list[LoggedRun]]] = {env: {} for env in panels}
    for env, groups in panels.items():
        for settings, runs in groups:
            label = _label(settings, [other for other, _ in groups])
            labelled[env][f"{label} [{len(labelled[env]) + 1}]" if label in labelled[env] else label] = runs
    return labelled


def _add(run: LoggedRun, runs: list[LoggedRun]) -> None:
    """Add a run to its group. Of two with the same seed only the longer stays, as a repeat is no further evidence."""
    for at, other in enumerate(runs):
        if "seed" in run.config and run.config["seed"] == other.config.get("seed"):
            shorter, runs[at] = sorted([run, other], key=lambda each: each.line_count)
            log.warning("%s repeats %s, with the same seed, so it is left out.", shorter.path, runs[at].path)
            return
    runs.append(run)


def _settings(run: LoggedRun) -> Settings:
    settings = {
        key: value
        for key, value in trees.leaves(run.config)
        if not any(key == each or key.startswith(f"{each}.") for each in _INCIDENTAL)
    }
    path = run.path.resolve()
    # Without a config, only the folder tells runs apart.
    return settings or {"policy.type": (path.parent if re.fullmatch(r"seed_\d+", path.name) else path).name}


def _label(own: Settings, everyone: Sequence[Settings]) -> str:
    """Label a group with its algorithm, and the keys that set it apart from the other groups of that algorithm."""
    algorithm = own.get("policy.type")
    peers = [other for other in everyone if other.get("policy.type") == algorithm]
    differing = {key for one in peers for key in one if any(other.get(key) != one[key] for other in peers)}
    parts = [f"{_shortened(key, differing)}={_shown(own[key])}" for key in own if key in differing]
    return ", ".join([str(algorithm or "run"), *parts])


def _shortened(key: str, keys: set[str]) -> str:
    """Drop a key's leading sections, unless they are needed to tell it from the other keys."""
    short = re.sub(r"^policy\.(learn\.|model\.|collect\.)?", "", key)
    return key if any(other != key and f".{other}".endswith(f".{short}") for other in keys) else short


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict) and list(value) == ["type"]:
        return str(value["type"])
    return value if isinstance(value, str) else json.dumps(value)
