"""The single envs inside Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`."""

import copy
import ctypes
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.faults import RESET, STEP, BadData
from pipeline.envs.infos import SEALED, Sealed
from pipeline.envs.workers.runner import copy_of_info, whole_numbers
from pipeline.envs.wrappers import StepResult

_PR_SET_PDEATHSIG = 1


class VectorMember(gym.Wrapper[Any, Any, Any, Any]):
    """Covers for what those vector envs do to their members' results. They lose the final observation of
    an env that reuses its array, cast observations unchecked, and merge infos by the first one's type."""

    enter_phase: Callable[[str], None] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.enter_phase is not None:
            self.enter_phase(RESET)
        obs, info = self.env.reset(**kwargs)
        return self._checked(obs), {SEALED: Sealed(info)}

    def step(self, action: Any) -> StepResult:
        if self.enter_phase is not None:
            self.enter_phase(STEP)
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), copy_of_info(info)
        return self._checked(obs), reward, terminated, truncated, {SEALED: Sealed(info)}

    def _checked(self, obs: Any) -> Any:
        space: Any = self.observation_space
        if space.shape is not None:
            if np.shape(obs) != space.shape:
                raise BadData(f"obs has shape {np.shape(obs)}, but its space declares {space.shape}")
            if space.dtype.kind != "f":
                whole_numbers("obs", np.asarray(obs), space.dtype)
        return obs


def failed_member(error: BaseException, phase: str) -> tuple[int | None, str]:
    """Which of a `SyncVectorEnv`'s envs raised, and in which phase. It does not say, but the traceback does."""
    frames = [(frame.f_locals.get("self"), frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__)]
    members = [
        each
        for owner, _ in frames
        if isinstance(owner, gym.vector.SyncVectorEnv)
        for each in getattr(owner, "envs", [])
    ]
    for owner, method in frames:
        if isinstance(owner, VectorMember) and owner in members:
            return members.index(owner), RESET if method == "reset" else phase
    return None, phase


def die_with_parent_on_linux() -> None:
    """For an `AsyncVectorEnv`'s worker, which would outlive a killed parent if its env hangs."""
    if sys.platform == "linux":
        signal.signal(signal.SIGINT, lambda number, frame: None)  # Ctrl-C is the parent's to handle.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
