"""`rlpipe resume`: starts a run again the way that it was started, by its recipe or by its script."""

import copy
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.cluster.program import Program
from pipeline.config.launcher import launcher
from pipeline.config.loading import checked, run_for_its_effects
from pipeline.config.overrides import apply_overrides
from pipeline.config.schema.replay import buffers_of
from pipeline.config.validation import with_defaults
from pipeline.kernel.errors import ConfigError, UsageError, log
from pipeline.runs.directory import check_is_run
from pipeline.runs.json_files import as_stored, read_json
from pipeline.runs.origin import Origin
from pipeline.runs.resume.request import Request, changed_keys, flattened, requests
from pipeline.system.imports import make_importable, run_script
from pipeline.training import train


def resume_run(
    run_dir: str | os.PathLike[str], overrides: Sequence[str] = (), announce: Callable[[Program], Any] = id
) -> dict[str, Any] | None:
    """What summary.json then holds; or None if a script was run, which speaks for itself.

    `announce` is told what is about to run, for other nodes to do the same.
    """
    _put_back(path := Path(run_dir).expanduser().resolve())
    check_is_run(run_dir)
    stored, origin = read_json(path / "config.json"), Origin.read(path)
    request = Request(path)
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
        cfg = _overridden(with_defaults(stored), overrides, request, origin)
        with _where_it_began(origin, request):
            if origin.config_file is not None:
                run_for_its_effects(Path(origin.config_file))
            announce(Program(cfg, origin.config_file))
            return train(cfg)
    script = _find_script(origin, path)
    if origin.config is not None and origin.config_call is not None:
        origin.config = as_stored(_overridden(with_defaults(origin.config), overrides, request, origin))
        request.origin = origin
        launcher.replacements[launcher.calls + origin.config_call] = origin.config
    elif overrides:
        raise ConfigError(f"{script} does not call load_config, so overrides can't reach it. Edit the script.")
    with _where_it_began(origin, request), _safe_from_the_script(request):
        announce(Program(script=str(script), module=origin.module, arguments=origin.arguments))
        run_script(script, origin.module, origin.arguments)
        if requests.of_command is not None:
            raise UsageError(f"{script} ended without running a task with a CkptSaver, so nothing was resumed.")
    return None


def _overridden(config: dict[str, Any], overrides: Sequence[str], request: Request, origin: Origin) -> Any:
    """Stored schedules are in absolute steps, so they keep their horizon."""
    edited = copy.deepcopy(config)
    apply_overrides(edited, overrides)
    if edited["run_dir"] != config["run_dir"]:
        raise ConfigError("run_dir: a run goes on in its own folder. Copy or move that, and resume it there.")
    changed_keys({"policy": {"type": config["policy"]["type"]}}, edited)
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
def _where_it_began(origin: Origin, request: Request) -> Iterator[None]:
    """Relative paths and modules mean what they did, if that folder still exists."""
    make_importable(os.getcwd())
    requests.of_command = request
    try:
        with chdir(origin.working_dir if os.path.isdir(origin.working_dir or "") else os.getcwd()):  # type: ignore[type-var]
            yield
    finally:
        requests.of_command = None
        launcher.replacements.clear()


@contextmanager
def _safe_from_the_script(request: Request) -> Iterator[None]:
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
    moved_along = path / os.path.relpath(origin.script, origin.run_dir)
    for script in (moved_along, Path(origin.script), Path(Path(origin.script).name)):
        with suppress(OSError):
            if script.is_file():
                return script.resolve()
    raise UsageError(f"{path} was started by {origin.script}, which is gone. Resume it from the folder that has it.")
