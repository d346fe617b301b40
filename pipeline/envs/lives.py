"""Atari games in which each life is an episode for the learner."""

from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.layers import InsertedLayer, layers_of
from pipeline.envs.scores import GOES_ON_KEY, LENGTH_KEY, RETURN_KEY
from pipeline.envs.wrappers import AnyEnv, StepResult


def with_lives_as_episodes(env: AnyEnv) -> AnyEnv:
    """Take over `terminal_on_life_loss` from `AtariPreprocessing`, with which a reset would start a new game."""
    layers = layers_of(env)
    for layer, outer in zip(layers, [*layers[1:], None], strict=True):
        if isinstance(layer, gym.wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
            layer.terminal_on_life_loss = False
            if outer is None:
                return _EpisodicLife(layer)
            outer.env = _EpisodicLife(layer)
    return env


class _EpisodicLife(InsertedLayer, gym.Wrapper[Any, Any, Any, Any]):
    """Ends an episode when a life is lost. The reset that follows goes on with the game, unless it has a seed."""

    def __init__(self, env: AnyEnv) -> None:
        super().__init__(env)
        self._return, self._length = 0.0, 0
        self._next_obs: np.ndarray | None = None  # Set between two lives of one game.
        self._time_limits = [each for each in layers_of(env) if isinstance(each, gym.wrappers.TimeLimit)]
        self._is_built = True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, self._next_obs = self._next_obs, None
        info = {"lives": self.env.ale.lives()}
        if obs is None or seed is not None:
            self._return, self._length = 0.0, 0
            obs, info = self.env.reset(seed=seed, options=options)
        return obs, info | {RETURN_KEY: self._return}

    def step(self, action: Any) -> StepResult:
        lives = self.env.ale.lives()
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._return, self._length = self._return + float(reward), self._length + 1
        left = self.env.ale.lives()
        # Some games show no lives for a few frames before they are over.
        goes_on = 0 < left < lives and not (terminated or truncated)
        self._next_obs = obs.copy() if goes_on else None
        score = {RETURN_KEY: self._return, LENGTH_KEY: self._length, GOES_ON_KEY: goes_on}
        return obs, reward, terminated or goes_on, truncated, info | score

    def state_dict(self) -> list[Any]:
        return [self._return, self._length, self._next_obs, [each._elapsed_steps for each in self._time_limits]]

    def load_state_dict(self, state: list[Any]) -> None:
        self._return, self._length, self._next_obs, elapsed = state
        for limit, steps in zip(self._time_limits, elapsed, strict=True):
            limit._elapsed_steps = steps
