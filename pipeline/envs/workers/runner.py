"""Steps one env, wherever it runs: checks what it returns, totals its episodes, and resets it when they end."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.data.trees import Tree, equal
from pipeline.envs.faults import ENV_ERRORS, RESET, STEP, BadData, Fault, Phase
from pipeline.envs.hidden_statistics import HiddenStatisticsWatch
from pipeline.envs.infos import copy_of_info, entry_of
from pipeline.envs.validation import (
    LARGEST_FLOAT32,
    LOWEST_FLOAT32,
    flag_as_bool,
    make_obs_copier,
    reward_as_float,
    short_vector_length,
    with_step_numbers,
)
from pipeline.envs.workers.journal import Journal
from pipeline.envs.workers.messages import EpisodeEnd, RestoreResult, StepOutcome
from pipeline.envs.wrappers import AnyEnv

MOST_STEPS = 100_000  # Of one episode in a journal. A resume has to take them all again.
_ARRAY = np.ndarray


class EnvRunner:
    """Owns one env. It calls `enter_phase` when it goes on to work that gets a time limit of its own.

    With `as_lists`, a step's observation is a list if it is a short vector of floats. One `tolist`
    then serves as the copy, the shape check and the search for NaN.
    """

    def __init__(
        self, env: AnyEnv, enter_phase: Callable[[Phase], None], as_lists: bool, journal_bytes: int | None
    ) -> None:
        self.env = env
        self._enter_phase, self._reset_env = enter_phase, HiddenStatisticsWatch(env).reset_env
        self._copy_obs = make_obs_copier(env.observation_space)
        self._list_length = short_vector_length(env.observation_space) if as_lists else 0
        self._total, self._length, self._earlier_steps = 0.0, 0, 0
        self._info: object = None
        self._journal = Journal(env, journal_bytes, MOST_STEPS)
        self._record = self._journal.actions.append
        self._record_until = 0  # The episode's length at which the journal must make room.
        self._takes_scalars = isinstance(env.action_space, gym.spaces.Discrete)
        self._usual_outcome = StepOutcome(None, 0.0, False, False, None, None)

    def reset(self, seed: int | None = None) -> Tree:
        self._total, self._length, self._earlier_steps = 0.0, 0, self._earlier_steps + self._length
        self._record_until = self._journal.begin_episode(seed)
        obs, self._info = self._reset_env(seed=seed)
        self._journal.find_state()
        try:
            return self._copy_obs(obs)
        except BadData as error:
            raise self._with_step_numbers(error) from None

    def step(self, action: Any) -> StepOutcome:
        """Step the env. The outcome holds until the next step, which may reuse it."""
        # It records a copy, because an env may work on its action in place.
        if self._length < self._record_until or self._make_room():
            self._record(
                action if self._takes_scalars else action.copy() if type(action) is _ARRAY else copy.deepcopy(action)
            )
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._length += 1
        self._info = info
        try:  # The usual case is checked inline, since a call costs 1% of a CartPole step.
            values = obs.tolist() if self._list_length and type(obs) is _ARRAY and obs.ndim == 1 else ()
            if values and len(values) == self._list_length and LOWEST_FLOAT32 < sum(values) < LARGEST_FLOAT32:
                obs = values
            else:
                obs = self._copy_obs(obs)
            if type(reward) is not float:
                reward = reward_as_float(reward)
            if not LOWEST_FLOAT32 <= reward <= LARGEST_FLOAT32:
                raise BadData(f"reward is {reward}")
        except BadData as error:
            raise self._with_step_numbers(error) from None
        self._total += reward
        try:  # NaN is true, and several values raise, so the flags need a check only at an episode's end.
            if not (terminated or truncated):
                outcome = self._usual_outcome
                outcome.obs, outcome.reward, outcome.info = obs, reward, info
                return outcome
        except (ValueError, RuntimeError):
            pass
        try:
            terminated, truncated = flag_as_bool("terminated", terminated), flag_as_bool("truncated", truncated)
        except BadData as error:
            raise self._with_step_numbers(error) from None
        return StepOutcome(obs, reward, terminated, truncated, copy_of_info(info), self._end_episode())

    def _make_room(self) -> bool:
        """Tell whether the journal goes on with this episode."""
        self._record_until = self._length + self._journal.make_room(self._length, self._total)
        return self._length < self._record_until

    def info_entry(self, key: str) -> Any:
        return copy.deepcopy(entry_of(self._info, key))

    def state_dict(self) -> dict[str, Any] | None:
        """Return what `restore` needs, or None if the episode is too long to be played again."""
        if self._journal.is_outgrown:
            return None
        return {"journal": self._journal.state_dict(), "total": self._total, "earlier_steps": self._earlier_steps}

    def lasting_state(self) -> list[Any]:
        return self._journal.lasting_state()

    def load_lasting_state(self, states: list[Any]) -> None:
        self._journal.load_lasting_state(states)

    def restore(self, state: dict[str, Any], expected_obs: Tree) -> RestoreResult:
        """Play the saved episode again, up to where it was."""
        try:
            seed, actions = self._journal.rewind(state["journal"])
            obs = self.reset(seed)
            if (snapshot := state["journal"].get("snapshot")) is not None:
                self._length, self._total = self._journal.skip_to(snapshot)
                self._record_until = self._length
            for action in actions:
                self._enter_phase(STEP)  # Each step gets the whole time limit.
                outcome = self.step(action)
                if outcome.end is not None:
                    return RestoreResult.FAILED
                obs = outcome.obs
            if type(obs) is list:  # It has the env's own precision, and the expected one has the space's.
                obs = np.array(obs, self.env.observation_space.dtype)
        except Exception:  # If the env has taken another course, the saved actions may be illegal.
            return RestoreResult.FAILED
        if not equal(obs, expected_obs) or self._journal.generator_states() != state["journal"]["generators"]:
            return RestoreResult.FAILED
        total, self._total, self._earlier_steps = self._total, state["total"], state["earlier_steps"]
        return RestoreResult.EXACT if total == self._total else RestoreResult.OTHER_REWARDS

    def _end_episode(self) -> EpisodeEnd:
        total, length = self._total, self._length
        self._enter_phase(RESET)
        try:
            return EpisodeEnd(total, length, self.reset())
        except ENV_ERRORS as error:  # The step itself was good, and is kept.
            return EpisodeEnd(total, length, Fault.of(error, RESET))
        finally:
            self._enter_phase(STEP)

    def _with_step_numbers(self, error: BadData) -> BadData:
        return BadData(with_step_numbers(error, self._length, self._earlier_steps + self._length))
