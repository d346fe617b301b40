"""The single envs inside Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`."""

import copy
import signal
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from pipeline.envs.faults import RESET, STEP, Phase
from pipeline.envs.hidden_statistics import HiddenStatisticsWatch
from pipeline.envs.infos import BOXED_INFO_KEY, BoxedInfo, copy_of_info
from pipeline.envs.validation import check_before_batching, flag_as_bool
from pipeline.envs.wrappers import AnyEnv, StepResult
from pipeline.system.portability import STOP_SIGNALS, die_with_forking_parent


class SubEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Protects one env's results from the vector env that holds it.

    Those vector envs lose the final observation of an env that reuses its array, cast observations
    unchecked, and merge infos by the first one's type.
    """

    enter_phase: Callable[[Phase], None] | None = None  # Restarts the clock, if the env is timed.

    def __init__(self, env: AnyEnv) -> None:
        super().__init__(env)
        self._watch = HiddenStatisticsWatch(env)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.enter_phase is not None:
            self.enter_phase(RESET)
        obs, info = self._watch.reset_env(**kwargs)
        obs = check_before_batching(self.observation_space, obs)
        return obs, {BOXED_INFO_KEY: BoxedInfo(info)}

    def step(self, action: Any) -> StepResult:
        if self.enter_phase is not None:
            self.enter_phase(STEP)
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated is not False or truncated is not False:
            terminated, truncated = flag_as_bool("terminated", terminated), flag_as_bool("truncated", truncated)
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), copy_of_info(info)
        obs = check_before_batching(self.observation_space, obs)
        return obs, reward, terminated, truncated, {BOXED_INFO_KEY: BoxedInfo(info)}


def find_failed_subenv(error: BaseException, phase: Phase) -> tuple[int | None, Phase]:
    """Find from the traceback which of a `SyncVectorEnv`'s envs raised, and in which phase."""
    frames = [(frame.f_locals.get("self"), frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__)]
    subenvs = [
        each
        for owner, _ in frames
        if isinstance(owner, gym.vector.SyncVectorEnv)
        for each in getattr(owner, "envs", [])
    ]
    for owner, method in frames:
        if isinstance(owner, SubEnv) and owner in subenvs:
            return subenvs.index(owner), RESET if method == "reset" else phase
    return None, phase


def tie_to_parent() -> None:
    """Call this in an `AsyncVectorEnv`'s worker, which would otherwise outlive a killed parent if its env hangs."""
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:  # What the terminal sends is the parent's to handle.
        signal.signal(number, lambda number, frame: None)
    die_with_forking_parent()
