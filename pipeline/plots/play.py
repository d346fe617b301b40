"""`rlpipe play`: evaluates a run's policy on one env, and records a video of it."""

import copy
import os
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

from pipeline.config.overrides import Overrides
from pipeline.config.validated import Config
from pipeline.envs.factory import make_env_manager, manager_kind, use_single_envs
from pipeline.envs.faults import EnvError
from pipeline.envs.manager import EnvManager
from pipeline.kernel import startup
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.plots.frame_capture import FrameCapture
from pipeline.plots.headless import explaining_opengl, is_from_opengl, opengl_advice, prepare_rendering
from pipeline.plots.video import FORMATS, Video
from pipeline.runs.output_files import replacing
from pipeline.system.imports import import_object
from pipeline.trained.env_choice import config_to_play, statistics_of_first_env
from pipeline.trained.env_overrides import EnvOverrides
from pipeline.trained.evaluation import evaluate
from pipeline.trained.loading import policy_of
from pipeline.trained.run_evaluation import first_env_seed
from pipeline.trained.stored_run import opened_run

_OF_WORKERS = ("envs_per_worker", "worker_affinity", "backend", "exchange", "stack", "min_get", "max_get")
_OF_MANY_ENVS = (
    *("env.num_envs", "eval.num_envs", "env.step_timeout", "env.start_timeout", "env.max_restarts"),
    *("env.envs_per_worker", "env.exchange", "env.stack", "env.max_get"),
)


def record_video(
    run_dir: str | os.PathLike[str],
    file: str,
    episodes: int,
    seed: int,
    *,
    best: bool = False,
    overrides: Overrides = (),
    trust: bool = False,
) -> tuple[list[float], float]:
    """Record a video of the greedy policy, and return the episodes' returns and the video's length in seconds."""
    if Path(file).suffix.lower() not in FORMATS:
        raise UsageError(f"{file}: the ending picks the format. Use {' or '.join(FORMATS)}.")
    prepare_rendering()
    changes = EnvOverrides(overrides)
    changes.refuse(_OF_MANY_ENVS, "play runs one env, in this process")
    with (
        explaining_opengl(),
        replacing(file) as partial,
        closing(Video(partial)) as video,
        opened_run(run_dir, trust=trust, is_typed=changes.is_typed) as run,
    ):
        trained = policy_of(run, best=best)
        policy, cfg = trained.adapted, config_to_play(run, trained, changes)
        startup.end()
        with closing(_capturing_env(cfg, video)) as env:
            changes.check_fit(policy, env)
            env.use_statistics(statistics_of_first_env(trained))
            returns = [evaluate(policy, env, 1, first_env_seed(seed) + episode)[0] for episode in range(episodes)]
        video.finish()
    return returns, video.seconds


def _capturing_env(cfg: Config, video: Video) -> EnvManager:
    if cfg.env.init_fn is not None:  # This process stands in for the worker.
        import_object(cfg.env.init_fn, "env.init_fn")()
    try:
        return _launched(cfg, video, {"render_mode": "rgb_array"})
    except (ConfigError, EnvError) as error:
        problem = str(error).partition("\n")[0].rstrip(". :")
        advice = opengl_advice() if is_from_opengl(str(error)) else ""
    # If it starts without the argument, that was the cause. It may render all the same.
    refusal = f'With render_mode="rgb_array", it does not start ({problem}). {advice}'
    return _launched(cfg, video, {}, refusal)


def _launched(cfg: Config, video: Video, kwargs: dict[str, Any], refusal: str = "") -> EnvManager:
    """Launch one of the run's envs in this process, with these further arguments and inside `FrameCapture`."""
    cfg = copy.deepcopy(cfg)
    settings: Any = cfg.env  # It is edited as the dict that it is.
    settings.kwargs = {**settings.kwargs, **next(iter(settings.per_env_kwargs), {}), **kwargs}
    settings.update(num_envs=1, per_env_kwargs=[], step_timeout=None, start_timeout=None, max_restarts=0)
    cfg.eval.num_envs = 1
    kind = manager_kind(settings)
    if kind == "vector":  # It stays a vector env, because its wrappers need one.
        settings.kwargs.update(vectorization_mode="sync", vector_kwargs={})
    elif kind == "batched":  # Each has a single env as its twin: Gymnasium's own, its source, or a `SingleEnv`.
        use_single_envs(cfg)
    elif settings.backend == "asyncio":
        settings.update(min_get=None, max_get=None)
    elif kind in ("parallel", "async"):  # Frames can't be captured in a worker.
        settings.update(dict.fromkeys(_OF_WORKERS), type="serial", init_fn=None)
    options = {"video": video, "env_id": settings.id, "refusal": refusal}
    settings.wrappers.append({"name": f"{FrameCapture.__module__}:FrameCapture", "kwargs": options})
    env = make_env_manager(cfg, evaluation=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*render_mode")  # `FrameCapture` gives a clearer message.
        env.launch()
    return env
