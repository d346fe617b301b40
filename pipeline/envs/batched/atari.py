"""Atari games on ale-py's vector env, which does the work of `pipeline.envs.atari:preprocess` in C++."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.envs.batched.base import BatchedEnv, Outcome
from pipeline.envs.scores import GOES_ON_KEY, LENGTH_KEY, RETURN_KEY
from pipeline.kernel.errors import ConfigError, log
from pipeline.system.imports import import_extra
from pipeline.system.threads import allowed_threads

# A seeded reset loads the ROM, which takes as long as 200 steps. So it waits until a resume would replay this many.
STEPS_BETWEEN_SEEDS = 4_000
_THEN_RESET = 128  # Added to a recorded action that ended a game.
_LARGEST_INT = 2**31 - 1


class AtariGames(BatchedEnv):
    """Takes the arguments of ale-py's single env, and the options of `preprocess`, under their names.

    The vector env can't save its emulators. So the state holds each one's latest seed and its actions since then,
    and the first step after `load_state_dict` plays them again.
    """

    def __init__(
        self,
        num_envs: int,
        game: str,
        *,
        repeat_action_probability: float = 0.25,
        full_action_space: bool = False,
        max_num_frames_per_episode: int | None = None,
        threads: int = 1,
        frames: int = 4,
        frame_skip: int = 4,
        noop_max: int = 30,
        screen_size: int | Sequence[int] = 84,
        grayscale_obs: bool = True,
        terminal_on_life_loss: bool = False,
    ) -> None:
        super().__init__(num_envs)
        width, height = screen_size if isinstance(screen_size, Sequence) else (screen_size, screen_size)
        self._emulators = import_extra("ale_py.vector_env", "atari", "Atari").AtariVectorEnv(
            game,
            num_envs,
            num_threads=min(num_envs, allowed_threads(_whole("env.kwargs.threads", threads))),
            max_num_frames_per_episode=min(max_num_frames_per_episode or _LARGEST_INT, _LARGEST_INT - 1),
            repeat_action_probability=repeat_action_probability,
            full_action_space=bool(full_action_space),
            img_width=_whole("env.wrappers: screen_size", width),
            img_height=_whole("env.wrappers: screen_size", height),
            grayscale=bool(grayscale_obs),
            frameskip=_whole("env.wrappers: frame_skip", frame_skip),
            noop_max=_whole("env.wrappers: noop_max", noop_max, least=0),
            stack_num=1,  # Its stacks would start with black frames.
            reward_clipping=False,
            use_fire_reset=False,
        )
        shape = (_whole("env.wrappers: frames", frames), *self._emulators.single_observation_space.shape[1:])
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = self._emulators.single_action_space
        self._ends_with_life = terminal_on_life_loss
        self._stacks = np.zeros((num_envs, *shape), np.uint8)
        self.lives, self.scores = np.zeros(num_envs, np.int64), np.zeros(num_envs)
        self._seeds, self._actions = np.zeros(num_envs, np.int64), [bytearray() for _ in range(num_envs)]
        self._needs_replay = False

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._emulators.ale.get_action_set()]

    def restart(self, seeds: Sequence[int] | None) -> np.ndarray:
        if seeds is not None:
            self.random.seed(seeds)
        self._needs_replay = False
        self._start_games(np.ones(self.num_envs, bool), steps_between_seeds=0)
        return self._stacks

    def advance(self, action: np.ndarray) -> Outcome:
        if self._needs_replay:
            self._replay()
        frame, reward, is_over, truncated, info = self._emulators.step(action)
        for actions, each in zip(self._actions, action.tolist(), strict=True):
            actions.append(each)
        self._stacks = final_obs = np.concatenate([self._stacks[:, 1:], frame], axis=1)
        self.elapsed += 1
        self.scores += reward
        truncated |= self.elapsed >= (self.max_episode_steps or np.inf)
        ended = is_over | truncated
        del info["env_id"]
        goes_on = np.zeros(self.num_envs, bool)
        if self._ends_with_life:  # Some games show no lives for a few frames before they are over.
            goes_on = (info["lives"] > 0) & (info["lives"] < self.lives) & ~ended
            info |= {RETURN_KEY: self.scores.copy(), LENGTH_KEY: self.elapsed.copy(), GOES_ON_KEY: goes_on}
        self.lives[:] = info["lives"]
        if (ended | goes_on).any():
            self._stacks = final_obs.copy()
            self._stacks[goes_on] = frame[goes_on]
            if ended.any():
                self._start_games(ended, STEPS_BETWEEN_SEEDS)
        return Outcome(self._stacks, reward, is_over | goes_on, truncated, final_obs, info)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"actions": [np.array(each, np.uint8) for each in self._actions]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        left_out = ("actions", "_ends_with_life")  # The latter is a setting, which a resume may change.
        super().load_state_dict({name: each for name, each in state.items() if name not in left_out})
        self._actions = [bytearray(each.tobytes()) for each in state["actions"]]
        self._needs_replay = True  # Not now, since evaluation's envs restart before they step.

    def close(self) -> None:
        self._emulators = None  # Its threads end when it is freed.

    def _start_games(self, mask: np.ndarray, steps_between_seeds: int) -> None:
        seeds = np.full(self.num_envs, -1)  # For which an emulator keeps its generators.
        for env_id in np.flatnonzero(mask).tolist():
            if len(actions := self._actions[env_id]) >= steps_between_seeds:
                seeds[env_id] = self._seeds[env_id] = self.random[env_id].integers(_LARGEST_INT)
                actions.clear()
            else:
                actions[-1] += _THEN_RESET
        frame, info = self._emulators.reset(seed=seeds[mask], options={"reset_mask": mask})
        self._stacks[mask], self.lives[mask] = frame[mask], info["lives"][mask]
        self.elapsed[mask] = self.scores[mask] = 0

    def _replay(self) -> None:
        """Bring the emulators to the saved state. They step together, so each is seeded when its own steps are left."""
        lengths = np.array([len(each) for each in self._actions])
        table = np.array([each.rjust(lengths.max(), b"\0") for each in self._actions], np.uint8)
        frame, _ = self._emulators.reset()
        for left in range(lengths.max(), -1, -1):
            if (starts := lengths == left).any():
                frame, _ = self._emulators.reset(seed=self._seeds[starts], options={"reset_mask": starts})
            if left:
                then_reset, action = np.divmod(table[:, -left].astype(np.int64), _THEN_RESET)
                frame = self._emulators.step(action)[0]
                if then_reset.any():
                    frame, _ = self._emulators.reset(options={"reset_mask": then_reset > 0})
        self._needs_replay = False
        if not np.array_equal(frame[:, 0], self._stacks[:, -1]):
            log.warning(
                "The Atari games under way were played again, but came out otherwise, as ale-py or the env's settings "
                "have changed. They go on from there, so the run differs from an unbroken one."
            )


def _whole(name: str, value: object, least: int = 1) -> int:
    """Check a number before C++ gets it, which might crash."""
    if not isinstance(value, int) or not least <= value <= _LARGEST_INT:
        raise ConfigError(f"{name} must be a whole number from {least} on, not {value!r}.")
    return value
