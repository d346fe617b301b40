"""Takes an env's frames from inside its manager, which resets the env before anyone else could see the last."""

import gc
import sys
import traceback
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.multi_agent import JointEnv
from pipeline.envs.wrappers import AnyEnv, StepResult
from pipeline.kernel.errors import UsageError
from pipeline.plots.headless import is_from_opengl, opengl_advice
from pipeline.plots.video import Video

_USUAL_FPS = 30
_CONTRACT = 'It must take render_mode="rgb_array", and return an image [height, width, 3] from render().'


class FrameCapture(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each episode's first frame to the video, and one after each step.

    `refusal` says why the env had to be built without a render mode, if it had.
    """

    def __init__(self, env: AnyEnv, video: Video, env_id: str, refusal: str) -> None:
        super().__init__(env)
        self._video, self._env_id, self._refusal, self._is_new = video, env_id, refusal, True
        self._scene = env.unwrapped.agents_env if isinstance(env.unwrapped, JointEnv) else env
        self._fps = _own_fps(self._scene) / _frames_a_step(env)
        self._float_scale = 255  # Floats run from 0 to 1, until a frame shows that they run to 255.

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
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # A half-built viewer also fails when freed.
        try:
            try:
                with warnings.catch_warnings(action="ignore"):
                    rendered = self._scene.render()
            except Exception as error:
                problem, advice = _described_error(error), _advice_for(error)
            else:
                if (frame := self._as_rgb(np.asarray(rendered))) is not None:
                    return frame
                problem, advice = f"returned {_described(rendered)}", None
            gc.collect()
        finally:
            sys.unraisablehook = hook
        raise UsageError(f"{self._env_id} can't be filmed: its render() {problem}. {advice or self._contract()}")

    def _as_rgb(self, image: np.ndarray) -> np.ndarray | None:
        """Convert an image in grey, RGB or RGBA to uint8 RGB. Return None for anything else."""
        image = image[..., None] if image.ndim == 2 else image
        if not (image.ndim == 3 and image.size and image.shape[2] in (1, 3, 4) and image.dtype.kind in "biuf"):
            return None
        if image.dtype != np.uint8:
            if not (image.min() > -0.01 and (top := image.max()) < 255.5):
                return None
            self._float_scale = 1 if top > 1.01 else self._float_scale
            scale = 1 if image.dtype.kind in "iu" else self._float_scale
            image = (image.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
        return np.broadcast_to(image[..., :3], (*image.shape[:2], 3))

    def _contract(self) -> str:
        modes = list(getattr(self._scene, "metadata", {}).get("render_modes") or ())
        if "rgb_array" in modes:
            return self._refusal.strip() or f"{_CONTRACT} Its values run from 0 to 255, or as floats to 1."
        offered = f"only the render modes {modes}" if modes else "no render modes"
        return f"Its metadata lists {offered}. {_CONTRACT} Without a video, use rlpipe eval."


def _advice_for(error: Exception) -> str | None:
    if is_from_opengl("".join(traceback.format_exception(error))):
        return opengl_advice()
    if isinstance(error, ImportError | gym.error.DependencyNotInstalled):
        return "Install what it names." + " pip install 'rlpipe[viz]' has pygame." * ("pygame" in str(error))
    return None


def _described_error(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = f"{type(error).__name__}: {error}".removesuffix(": ").rstrip(".")
    return f"raised {text} ({place.filename}, line {place.lineno})"


def _described(frame: object) -> str:
    if not isinstance(frame, np.ndarray):
        return "None" if frame is None else f"a {type(frame).__name__}"
    has_range = frame.size and frame.dtype.kind in "iuf"
    return f"{frame.dtype}{list(frame.shape)}" + (f" from {frame.min():g} to {frame.max():g}" if has_range else "")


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
