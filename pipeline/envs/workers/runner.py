"""One env, wherever it runs: checks what it returns, totals its episodes, and resets it when they end."""

import copy
import math
from collections.abc import Callable
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.data.spaces import children, is_composite, is_supported
from pipeline.data.trees import Tree, equal
from pipeline.envs.faults import RESET, STEP, BadData, Fault, Overdue
from pipeline.envs.infos import entry_of
from pipeline.envs.workers.journal import MOST_STEPS, Journal

# obs, reward, terminated, truncated, info, and for a step that ends an episode, an Ending.
Outcome = tuple[Tree, float, bool, bool, Any, Any]
# The episode's total reward and length, and the next one's first observation, or the Fault of the reset.
Ending = tuple[float, int, Any]

ENV_ERRORS = (Exception, SystemExit, Overdue)
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_LOWEST = -LARGEST_FLOAT32
_ARRAY = np.ndarray
_NUMBERS = (float, int, np.number)
_FEW = 48  # Up to here, summing in Python is quicker than np.isfinite.


class Replayed(Enum):
    SAME, OTHER_REWARDS, DIFFERENT = range(3)


class EnvRunner:
    """With `as_lists`, a step's observation is a list if it is a short vector of floats. One `tolist`
    then serves as the copy, the shape check and the search for NaN."""

    def __init__(self, env: gym.Env[Any, Any], enter_phase: Callable[[str], None], as_lists: bool) -> None:
        self.env = env
        self._enter_phase = enter_phase
        self._copy_obs = _checked_copier(env.observation_space, "obs")
        space: Any = env.observation_space
        self._list_length = space.shape[0] if as_lists and _is_short_vector(space) else 0
        self._total, self._length, self._earlier_steps = 0.0, 0, 0
        self._info: Any = None
        self._journal = Journal(env)
        self._record = self._journal.actions.append
        self._takes_scalars = isinstance(env.action_space, gym.spaces.Discrete)

    def reset(self, seed: int | None = None) -> Tree:
        self._total, self._length, self._earlier_steps = 0.0, 0, self._earlier_steps + self._length
        self._journal.begin_episode(seed)
        obs, self._info = self.env.reset(seed=seed)
        self._journal.find_holders()
        try:
            return self._copy_obs(obs)
        except BadData as error:
            raise self._located(error) from None

    def step(self, action: Any) -> Outcome:
        if self._length < MOST_STEPS:  # A copy, because an env may work on its action in place.
            self._record(
                action if self._takes_scalars else action.copy() if type(action) is _ARRAY else copy.deepcopy(action)
            )
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._length += 1
        self._info = info
        try:
            values = obs.tolist() if self._list_length and type(obs) is _ARRAY and obs.ndim == 1 else ()
            if values and len(values) == self._list_length and _LOWEST < sum(values) < LARGEST_FLOAT32:
                obs = values
            else:
                obs = self._copy_obs(obs)
            if type(reward) is not float:
                reward = _as_float(reward)
            if not _LOWEST <= reward <= LARGEST_FLOAT32:
                raise BadData(f"reward is {reward}")
        except BadData as error:
            raise self._located(error) from None
        self._total += reward
        if terminated or truncated:
            return obs, reward, bool(terminated), bool(truncated), copy_of_info(info), self._end()
        return obs, reward, False, False, info, None

    def info_entry(self, key: str) -> Any:
        return copy.deepcopy(entry_of(self._info, key))

    def state_dict(self) -> dict[str, Any] | None:
        """None if the episode is too long to be played again."""
        if self._length > MOST_STEPS:
            return None
        return {"journal": self._journal.state_dict(), "total": self._total, "earlier_steps": self._earlier_steps}

    def lasting_state(self) -> list[Any]:
        return self._journal.lasting_state()

    def load_lasting_state(self, states: list[Any]) -> None:
        self._journal.load_lasting_state(states)

    def replay(self, state: dict[str, Any], expected_obs: Tree) -> Replayed:
        """Play the saved episode again, up to where it was."""
        try:
            seed, actions = self._journal.rewind(state["journal"])
            obs = self.reset(seed)
            for action in actions:
                self._enter_phase(STEP)  # Each step gets the whole time limit.
                obs, *_, ending = self.step(action)
                if ending is not None:
                    return Replayed.DIFFERENT
        except Exception:  # Actions for another situation may be illegal in this one.
            return Replayed.DIFFERENT
        if not equal(obs, expected_obs) or self._journal.generator_states() != state["journal"]["generators"]:
            return Replayed.DIFFERENT
        total, self._total, self._earlier_steps = self._total, state["total"], state["earlier_steps"]
        return Replayed.SAME if total == self._total else Replayed.OTHER_REWARDS

    def _end(self) -> Ending:
        total, length = self._total, self._length
        self._enter_phase(RESET)
        try:
            return total, length, self.reset()
        except ENV_ERRORS as error:  # The step itself was good, and is kept.
            return total, length, Fault.of(error, RESET)
        finally:
            self._enter_phase(STEP)

    def _located(self, error: BadData) -> BadData:
        return located(str(error), self._length, self._earlier_steps + self._length)


def copy_of_info(info: Any) -> Any:
    """For an episode's last step: the reset that follows may clear containers that the env reuses."""
    if type(info) is dict:
        return {key: copy_of_info(value) for key, value in info.items()}
    return info.copy() if type(info) in (list, np.ndarray) else info


def located(problem: str, episode_step: int, step: int) -> BadData:
    return BadData(f"{problem}, at step {step} of this env (step {episode_step} of its episode)")


def describe_nonfinite(field: str, array: np.ndarray) -> str:
    position = np.argwhere(~np.isfinite(array))[0].tolist()
    return f"{field}{position or ''} is {'NaN' if np.isnan(array[tuple(position)]) else 'infinite'}"


def _as_float(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, _NUMBERS) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise BadData(f"reward is {reward!r}, not one number") from None


def _is_short_vector(space: Any) -> bool:
    return (
        is_supported(space)
        and space.shape is not None
        and space.dtype.kind == "f"
        and len(space.shape) == 1
        and space.shape[0] <= _FEW
    )


def whole_numbers(field: str, given: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if given.dtype.kind == "f" and not np.isfinite(given).all():
        raise BadData(describe_nonfinite(field, given))
    array = given.astype(dtype)
    if given.dtype != dtype and not np.array_equal(array, given):
        raise BadData(f"{field} has values that its space's {dtype} can't hold")
    return array


def _checked_copier(space: Any, field: str) -> Callable[[Any], Tree]:
    """From a member of the space to an array tree. It is a copy, because envs may reuse what they return."""
    if not is_supported(space):
        return lambda member: member
    if is_composite(space):
        parts = [(key, str(key), _checked_copier(child, f"{field}.{key}")) for key, child in children(space)]

        def copy_tree(member: Any) -> Tree:
            try:
                return {name: copier(member[key]) for key, name, copier in parts}
            except (LookupError, TypeError):
                found = f"the keys {list(member)}" if isinstance(member, dict) else f"a {type(member).__name__}"
                raise BadData(f"{field} does not have the parts {[key for key, _, _ in parts]}; got {found}") from None

        return copy_tree

    shape, dtype = space.shape, space.dtype
    is_float = dtype.kind == "f"
    is_short_vector = _is_short_vector(space)

    def copy_array(member: Any) -> np.ndarray:
        try:
            array = np.array(member, dtype) if is_float else whole_numbers(field, np.asarray(member), dtype)
        except (TypeError, ValueError) as error:
            raise BadData(f"{field} is not an array of {dtype} ({error})") from None
        if array.shape != shape:
            raise BadData(f"{field} has shape {array.shape}, but its space declares {shape}")
        if is_float and not (is_short_vector and math.isfinite(sum(array.tolist()))) and not np.isfinite(array).all():
            raise BadData(describe_nonfinite(field, array))
        return array

    return copy_array
