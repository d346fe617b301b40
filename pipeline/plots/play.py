"""Evaluates a run on one env that is filmed."""

import copy
import os
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

from pipeline.envs.factory import make_env_manager
from pipeline.envs.manager import EnvManager
from pipeline.kernel import startup
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.plots.frame_capture import Filmed
from pipeline.plots.video import FORMATS, Video
from pipeline.runs.output_files import replacing
from pipeline.system.imports import import_object
from pipeline.trained.evaluation import evaluate
from pipeline.trained.loading import load_policy
from pipeline.trained.scoring import find_users_code, first_env_seed

_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
_OF_WORKERS = ("envs_per_worker", "worker_affinity", "backend", "exchange", "stack", "min_get", "max_get")


def film_run(
    run_dir: str | os.PathLike[str], file: str, episodes: int, seed: int, *, best: bool = False
) -> tuple[list[float], float]:
    """The episodes' returns, and the video's length in seconds."""
    if Path(file).suffix.lower() not in FORMATS:
        raise UsageError(f"{file}: the ending picks the format. Use {' or '.join(FORMATS)}.")
    for name, value in _HEADLESS.items():
        os.environ.setdefault(name, value)
    with replacing(file) as partial, closing(Video(partial)) as video:
        find_users_code(run_dir)
        policy = load_policy(run_dir, best=best).policy
        startup.end()
        with closing(_filmed_env(policy.cfg, video)) as env:
            returns = [evaluate(policy, env, 1, first_env_seed(seed) + episode)[0] for episode in range(episodes)]
        video.finish()
    return returns, video.seconds


def _filmed_env(cfg: Any, video: Video) -> EnvManager:
    if cfg.env.init_fn is not None:  # This process stands in for the worker.
        import_object(cfg.env.init_fn, "env.init_fn")()
    try:
        return _launched(cfg, video, {"render_mode": "rgb_array"})
    except ConfigError as error:
        if "render_mode" not in str(error):
            raise
    return _launched(cfg, video, {})  # It takes no such argument, but may render all the same.


def _launched(cfg: Any, video: Video, kwargs: dict[str, Any]) -> EnvManager:
    """One env, in this process."""
    cfg = copy.deepcopy(cfg)
    settings = cfg.env
    settings.kwargs = {**settings.kwargs, **next(iter(settings.per_env_kwargs), {}), **kwargs}
    settings.update(num_envs=1, per_env_kwargs=[], step_timeout=None, start_timeout=None, max_restarts=0)
    cfg.eval.num_envs = 1
    if settings.type == "vector":  # Kept for its wrappers' sake.
        settings.kwargs.update(vectorization_mode="sync", vector_kwargs={})
    elif settings.backend == "asyncio":
        settings.update(min_get=None, max_get=None)
    else:
        settings.update(dict.fromkeys(_OF_WORKERS), type="serial", init_fn=None)
    settings.wrappers.append({"name": f"{Filmed.__module__}:Filmed", "kwargs": {"video": video, "env_id": settings.id}})
    env = make_env_manager(cfg, evaluation=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*render_mode")  # `Filmed` says it better.
        env.launch()
    return env
