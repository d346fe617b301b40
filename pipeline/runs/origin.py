"""origin.json: how a run was started, so that `rlpipe resume` can start it the same way."""

import os
import sys
import sysconfig
from dataclasses import asdict, dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import Any, Self

from pipeline.config.launcher import launcher
from pipeline.kernel.task import current_task
from pipeline.runs.json_files import read_json, write_json
from pipeline.runs.versions import package_versions

_runs_in_this_process = count()


class StartedByRecipe:
    """Marks, as `task.shared(StartedByRecipe).is_so`, a task that the config alone describes."""

    is_so = False


@dataclass
class Origin:
    """The defaults describe a run of a recipe, as those are that have no such file."""

    by_recipe: bool = True
    run_dir: str | None = None
    working_dir: str | None = None
    config_file: str | None = None
    script: str | None = None
    module: str | None = None  # If the script was started with `python -m`.
    arguments: list[str] = field(default_factory=list)
    earlier_runs: int = 0
    config_call: int | None = None  # The call of `load_config` that gave the run's config, and its result.
    config: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None  # Of `rlpipe launch`, as is the next.
    cluster: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_this_process(cls, run_dir: Path, cfg: Any) -> Self:
        calls = list(reversed(launcher.loaded))
        same_folder = [each for each in calls if Path(each.result.get("run_dir") or "").resolve() == run_dir]
        loaded = next(iter([each for each in calls if each.result is cfg] or same_folder or calls), None)
        script, module = _users_script()
        by_recipe = current_task().shared(StartedByRecipe).is_so and (launcher.is_cli or script is None)
        origin = cls(by_recipe, str(run_dir), os.getcwd(), loaded.file if loaded else None)
        origin.versions = package_versions(cfg)
        if (link := current_task().router.link) is not None:
            origin.plan = asdict(link.plan)
            origin.cluster = dict(link.settings)
        if not by_recipe:
            origin.script, origin.module, origin.arguments = script, module, sys.argv[1:] if script else []
            origin.earlier_runs = current_task().shared(_RunNumber).number
            if loaded is not None:
                origin.config_call, origin.config = loaded.number, loaded.config
        return origin

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        stored = read_json(run_dir / "origin.json") if (run_dir / "origin.json").exists() else {}
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def write(self, run_dir: Path) -> None:
        write_json(run_dir / "origin.json", asdict(self))


def _users_script() -> tuple[str | None, str | None]:
    """Its path and its module. A notebook's kernel or a test runner is none."""
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", "")).resolve()
    is_tool = any(path.is_relative_to(sysconfig.get_path(each)) for each in ("stdlib", "purelib", "scripts"))
    if is_tool or not path.is_file():
        return None, None
    return str(path), getattr(getattr(main, "__spec__", None), "name", None)


class _RunNumber:
    def __init__(self) -> None:
        self.number = next(_runs_in_this_process)
