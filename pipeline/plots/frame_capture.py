"""Takes an env's frames from inside its manager, which resets the env before anyone else could see the last."""

import ctypes.util
import gc
import os
import sys
import traceback
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.multi_agent import JointEnv
from pipeline.envs.wrappers import AnyEnv, StepResult
from pipeline.kernel.errors import UsageError
from pipeline.plots.video import Video

_USUAL_FPS = 30
_FOR_MUJOCO = (
    "Without a display, MuJoCo needs EGL or OSMesa: install one (apt install libegl1, or libosmesa6), "
    "and set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
)
_FOR_OTHERS = 'It must take render_mode="rgb_array", and return a uint8 image [height, width, 3] from render().'


class FrameCapture(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each episode's first frame to the video, and one after each step."""

    def __init__(self, env: AnyEnv, video: Video, env_id: str) -> None:
        super().__init__(env)
        self._video, self._env_id, self._is_new = video, env_id, True
        self._scene = env.unwrapped.agents_env if isinstance(env.unwrapped, JointEnv) else env
        self._fps = _own_fps(self._scene) / _frames_a_step(env)
        self._is_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        if self._is_mujoco:
            _choose_gl()

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._is_new = True  # No frame yet, because the manager also starts an episode after the last.
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> StepResult:
        if self._is_new:
            self._is_new = False
            self._video.add(self._frame(), self._fps)
        result = self.env.step(action)
        self._video.add(self._frame(), self._fps)
        return result

    def _frame(self) -> np.ndarray:
        frame: Any = None
        advice = _FOR_MUJOCO if self._is_mujoco else _FOR_OTHERS
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # A half-built viewer also fails when freed.
        try:
            try:
                with warnings.catch_warnings(action="ignore"):
                    frame = self._scene.render()
                problem = f"returned {_described(frame)}"
            except Exception as error:
                problem = f"raised {type(error).__name__}: {error}".removesuffix(": ").rstrip(".")
                place = traceback.extract_tb(error.__traceback__)[-1]
                problem += f" ({place.filename}, line {place.lineno})"
                if isinstance(error, ImportError | gym.error.DependencyNotInstalled) and not self._is_mujoco:
                    advice = "Install what it names. pip install 'rlpipe[viz]' has pygame."
            if isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.size:
                frame = frame[..., None] if frame.ndim == 2 else frame
                if frame.ndim == 3 and frame.shape[2] in (1, 3, 4):
                    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
            gc.collect()
        finally:
            sys.unraisablehook = hook
        raise UsageError(f"{self._env_id} can't be filmed: its render() {problem}. {advice}")


def _described(frame: object) -> str:
    if isinstance(frame, np.ndarray):
        return f"{frame.dtype}{list(frame.shape)}"
    return "None" if frame is None else f"a {type(frame).__name__}"


def _own_fps(scene: Any) -> float:
    game = getattr(scene, "unwrapped", scene)
    if hasattr(game, "ale") and hasattr(game, "_frameskip"):  # Atari states one rate, however many frames it skips.
        return 60 / float(np.mean(game._frameskip))
    return float(getattr(scene, "metadata", {}).get("render_fps") or _USUAL_FPS)


def _frames_a_step(env: AnyEnv) -> int:
    """Count the frames that wrappers skip in a step, which the env's stated frame rate leaves out."""
    if not isinstance(env, gym.Wrapper):
        return 1
    own = env.frame_skip if isinstance(env, gym.wrappers.AtariPreprocessing) else vars(env).get("_skip", 1)
    return int(own) * _frames_a_step(env.env)


def _choose_gl() -> None:
    """Choose a headless OpenGL backend if there is no display, which MuJoCo's default one needs."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))):
        os.environ["MUJOCO_GL"] = "egl" if ctypes.util.find_library("EGL") else "osmesa"
