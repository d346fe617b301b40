"""Sets the process up to start a run again as it was started before, by its recipe or by its script."""

import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from pipeline.config.algorithms import BUILT_IN
from pipeline.config.loading import checked, find_stored_classes
from pipeline.config.overrides import Overrides, apply_overrides
from pipeline.config.validated import Config, buffers_of
from pipeline.config.validation import with_defaults
from pipeline.kernel.errors import ConfigError, UsageError, log
from pipeline.kernel.invocation import ConfigValues, ResumeRequest, invoked
from pipeline.runs.directory import check_is_run
from pipeline.runs.entry_point import EntryPoint, RecipeEntry, ScriptEntry
from pipeline.runs.json_files import as_read_back, read_json
from pipeline.runs.origin import Origin
from pipeline.runs.resume.config_changes import changed_keys, flattened
from pipeline.system.imports import make_importable
from pipeline.system.object_names import with_local_names


@contextmanager
def restarted(run_dir: str | os.PathLike[str], overrides: Overrides) -> Iterator[EntryPoint]:
    """Yield what the block must run for this run to go on, with these overrides."""
    _put_back(path := Path(run_dir).expanduser().resolve())
    check_is_run(run_dir)
    stored, origin = read_json(path / "config.json"), Origin.read(path)
    request, relocation = ResumeRequest(path), origin.relocation(path)
    config_file = str(found) if (found := relocation.find_file(origin.config_file)) else origin.config_file
    working_dir = relocation.find_working_dir()
    if origin.by_recipe:
        if not stored:
            raise UsageError(f"{path} does not say which script started it. Call pipeline.resume in that script.")
        if origin.run_dir is None:
            log.warning(
                "%s does not say how it was started, so the recipe %s is assumed. "
                "If a script of yours started it, stop now, and call pipeline.resume in that.",
                path,
                stored["recipe"],
            )
        stored = with_local_names(stored, found)
        find_stored_classes(stored, config_file, working_dir)
        cfg = _overridden(with_defaults(stored), overrides, request, origin)
        with _working_in(working_dir), invoked(resume=request):
            yield RecipeEntry(cfg, config_file, origin.registration_for(cfg))
        return
    script, fixed_configs = _find_script(origin, path), {}
    if origin.config is not None and origin.config_call is not None:
        find_stored_classes(origin.config, config_file, script.parent, working_dir)
        fixed_configs[origin.config_call] = cache(partial(_script_config, origin.config, overrides, request, origin))
        if origin.config["policy"]["type"] in BUILT_IN:  # Another class may exist only once the script has run.
            fixed_configs[origin.config_call]()
    elif overrides:
        raise ConfigError(f"{script} does not call load_config, so overrides can't reach it. Edit the script.")
    with (
        _working_in(replace(relocation, working_dir=origin.script_started_in or working_dir).find_working_dir()),
        _safe_from_the_script(request),
        invoked(resume=request, fixed_configs=fixed_configs) as invocation,
    ):
        yield ScriptEntry(str(script), origin.module, origin.arguments)
        if invocation.resume is not None:
            raise UsageError(f"{script} ended without running a task with a CkptSaver, so nothing was resumed.")


def _script_config(stored: ConfigValues, overrides: Overrides, request: ResumeRequest, origin: Origin) -> ConfigValues:
    request.script_config = config = as_read_back(_overridden(with_defaults(stored), overrides, request, origin))
    return config


def _overridden(config: ConfigValues, overrides: Overrides, request: ResumeRequest, origin: Origin) -> Config:
    """Apply overrides to a stored config. Its schedules are in absolute steps, so they keep their horizon."""
    edited = copy.deepcopy(config)
    apply_overrides(edited, overrides)
    if edited["run_dir"] != config["run_dir"]:
        raise ConfigError("run_dir: a run goes on in its own folder. Copy or move that, and resume it there.")
    # Before validation, which would complain of the old algorithm's keys instead.
    changed_keys(*({"policy.type": dict(flattened(each)).get("policy.type")} for each in (config, edited)))
    cfg = checked(edited | {"run_dir": str(request.path)})
    values = dict(flattened(cfg))
    request.overridden = {key: values[key] for key in changed_keys(config, cfg) if key in values}
    began_in = Path(origin.working_dir or "", config["run_dir"]).resolve()
    for buffer in buffers_of(cfg):
        file = Path(origin.working_dir or "", buffer.storage.get("path") or "/").resolve()
        if file.is_relative_to(began_in):  # It has moved with the run.
            buffer.storage.path = str(request.path / file.relative_to(began_in))
    return cfg


@contextmanager
def _working_in(folder: str) -> Iterator[None]:
    """Work in the folder that the run began in, so that relative paths mean what they did."""
    make_importable(os.getcwd())
    with chdir(folder):
        yield


@contextmanager
def _safe_from_the_script(request: ResumeRequest) -> Iterator[None]:
    """Many scripts clear their run directory first. Hard links keep its files until the script opens the run."""
    with suppress(OSError):
        shutil.copytree(request.path, _spare(request.path), copy_function=os.link)
    request.before_opening = partial(_put_back, request.path)
    try:
        yield
    finally:
        _put_back(request.path)


def _put_back(path: Path) -> None:
    def link_if_missing(source: str, target: str) -> None:
        with suppress(FileExistsError):
            os.link(source, target)

    if _spare(path).is_dir():
        shutil.copytree(_spare(path), path, copy_function=link_if_missing, dirs_exist_ok=True)
        shutil.rmtree(_spare(path))


def _spare(path: Path) -> Path:
    return path.parent / f".{path.name}.resuming"


def _find_script(origin: Origin, path: Path) -> Path:
    advice = "Call pipeline.resume in the code that started it, and run that again."
    if origin.script is None:
        raise UsageError(f"{path} was not started by a script or by `rlpipe train`. {advice}")
    if origin.earlier_runs:
        raise UsageError(f"{origin.script} made other runs before {path}, and would repeat them. {advice}")
    relocation = origin.relocation(path)
    for script in (relocation.moved_along(origin.script), relocation.find_file(origin.script)):
        if script is not None and os.path.isfile(script):
            return script.resolve()
    raise UsageError(f"{path} was started by {origin.script}, which is gone. Resume it from the folder that has it.")
