"""Asking for a run to be resumed, and what may change when it is."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pipeline.kernel.errors import ConfigError
from pipeline.runs.json_files import as_stored, read_json
from pipeline.runs.origin import Origin

T = TypeVar("T")

# These shape the stored state, or were used up in making it. A buffer knows which of its own keys do.
_FIXED = (
    "seed",
    "recipe",
    "env.id",
    "env.num_envs",
    "env.info_keys",
    "policy.type",
    "policy.model",
    "policy.connectors",
    "policy.modules",
    "policy.atoms",
    "policy.v_min",
    "policy.v_max",
    "policy.learn.alpha",
    "replay.size",
)


@dataclass
class Request:
    path: Path
    # From `rlpipe resume`: the values that its overrides ask for, and the origin to record once they have held.
    overridden: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    before_opening: Callable[[], None] = lambda: None


class Requests:
    def __init__(self) -> None:
        self.by_path: dict[Path, Request] = {}
        # Meant for the next run that is opened, wherever its script says that it lies: it may have been moved.
        self.of_command: Request | None = None

    def take(self, path: Path) -> Request | None:
        own = self.by_path.pop(path, None)
        request, self.of_command = self.of_command or own, None
        return request


requests = Requests()


def resume(run: T) -> T:
    """Have the task go on from the newest whole checkpoint of this config's `run_dir`, or of this folder.

    If there is no run yet, it starts one. Call it before `task.run`, and build from the config that it
    returns, whose schedules keep the run's horizon: `cfg = resume(load_config(...))`.
    """
    given: Any = run
    path = Path(given if isinstance(given, str | os.PathLike) else given["run_dir"]).expanduser().resolve()
    if not (path / "config.json").exists():
        return run
    stored = read_json(path / "config.json")
    if isinstance(given, Mapping):
        given = copy.deepcopy(given)
        _keep_horizons(given, stored)
        changed_keys(stored, given)
    requests.by_path[path] = Request(path)
    return given  # type: ignore[no-any-return]


def changed_keys(stored: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[str]:
    """Refuses those that the stored state can't follow."""
    before, now = dict(flattened(stored)), dict(flattened(as_stored(cfg)))
    changed = [key for key in before if now.get(key) != before[key] and key != "run_dir"]
    changed += [key for key in now if key not in before and ".kwargs." in key]
    if fixed := [key for key in changed if any(f"{key}.".startswith(f"{each}.") for each in _FIXED)]:
        raise ConfigError(
            "\n".join(f"{key}: the run was made with {before.get(key)!r}, not {now.get(key)!r}." for key in fixed)
            + "\nIts stored state does not fit another value. Leave it as it was, or start a new run."
        )
    return changed


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _keep_horizons(section: Any, stored: Any) -> None:
    if isinstance(section, list) and isinstance(stored, list):
        for each, stored_each in zip(section, stored, strict=False):
            _keep_horizons(each, stored_each)
    elif isinstance(section, dict) and isinstance(stored, dict):
        if section.keys() == stored.keys() == {"start", "end", "type", "steps"}:
            section["steps"] = stored["steps"]
        for name in section.keys() & stored.keys():
            _keep_horizons(section[name], stored[name])
