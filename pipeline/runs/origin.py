"""origin.json: how a run was started, so that `rlpipe resume` can start it the same way."""

import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from pipeline.kernel.invocation import ConfigValues, current_invocation
from pipeline.kernel.task import current_task
from pipeline.runs.code_digests import Digests, code_digests
from pipeline.runs.env_registration import Registration, registration_of
from pipeline.runs.json_files import read_json, write_json
from pipeline.runs.places import settled_working_dir
from pipeline.runs.versions import package_versions
from pipeline.system.relocation import Relocation


class StartedByRecipe:
    """Marks, as `task.shared(StartedByRecipe).is_set`, a task that the config alone describes."""

    is_set = False


@dataclass
class Origin:
    """The content of origin.json. A run that lacks the file is taken to have been started by its recipe."""

    by_recipe: bool = True
    run_dir: str | None = None
    working_dir: str | None = None
    config_file: str | None = None
    script: str | None = None
    module: str | None = None  # If the script was started with `python -m`.
    arguments: list[str] = field(default_factory=list)
    earlier_runs: int = 0
    config_call: int | None = None  # The call of `load_config` that gave the run's config, and its result.
    config: ConfigValues | None = None
    plan: dict[str, Any] | None = None  # Of `rlpipe launch`, as is the next.
    cluster: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    script_started_in: str | None = None  # The script may have left that folder for `working_dir`.
    # These three are as of the latest start or resume.
    writer: str | None = None  # See `Claim`.
    env_registration: Registration | None = None
    code: Digests = field(default_factory=dict)

    @classmethod
    def of_this_process(cls, run_dir: Path, cfg: Mapping[str, object] | None) -> Self:
        invocation = current_invocation()
        calls = list(reversed(invocation.config_loads))
        same_folder = [each for each in calls if Path(each.result.get("run_dir") or "").resolve() == run_dir]
        loaded = next(iter([each for each in calls if each.result is cfg] or same_folder or calls), None)
        script, module = _users_script()
        by_recipe = current_task().shared(StartedByRecipe).is_set and (invocation.is_command or script is None)
        origin = cls(by_recipe, str(run_dir), settled_working_dir(), loaded.file if loaded else None)
        origin.versions = package_versions(cfg)
        if (link := current_task().router.link) is not None and (launch := link.launch_record()) is not None:
            origin.plan, origin.cluster = dict(launch.plan), dict(launch.cluster)
        if not by_recipe:
            origin.script, origin.module, origin.arguments = script, module, sys.argv[1:] if script else []
            origin.script_started_in = invocation.started_in
            origin.earlier_runs = current_task().shared(_RunNumber).number
            if loaded is not None:
                origin.config_call, origin.config = loaded.number, loaded.values
        return origin

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        stored = read_json(run_dir / "origin.json") if (run_dir / "origin.json").exists() else {}
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def relocation(self, run_dir: Path) -> Relocation:
        return Relocation(self.run_dir, self.working_dir, run_dir)

    def registration_for(self, cfg: Mapping[str, Any] | None) -> Registration | None:
        """Return what this config's `env.id` stood for in training, if it is the id that was trained on."""
        known = self.env_registration
        return known if known is not None and known["id"] == (cfg or {}).get("env", {}).get("id") else None

    def with_present_code(self, run_dir: Path, cfg: Mapping[str, Any] | None) -> Self:
        """Return a copy that records the env and the user's code as this process has them."""
        registration = registration_of(cfg)
        return replace(self, env_registration=registration, code=self.present_digests(run_dir, cfg, registration))

    def present_digests(
        self, run_dir: Path, cfg: Mapping[str, Any] | None, registration: Registration | None
    ) -> Digests:
        named = dict(cfg or {})
        if registration is not None:
            named["env"] = {**named["env"], "id": registration["entry_point"].removesuffix("<partial>")}
        return code_digests(named, self.relocation(run_dir).find_file(self.config_file))

    def write(self, run_dir: Path) -> None:
        write_json(run_dir / "origin.json", asdict(self))


def _users_script() -> tuple[str | None, str | None]:
    """Return the running script's path and module. A notebook's kernel or a test runner does not count as one."""
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", "")).resolve()
    is_tool = any(path.is_relative_to(sysconfig.get_path(each)) for each in ("stdlib", "purelib", "scripts"))
    if is_tool or not path.is_file():
        return None, None
    return str(path), getattr(getattr(main, "__spec__", None), "name", None)


class _RunNumber:
    """How many tasks of the script have made a run before this one."""

    def __init__(self) -> None:
        invocation = current_invocation()
        self.number = invocation.script_runs
        invocation.script_runs += 1
