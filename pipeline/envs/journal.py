"""What it takes to bring a new env to where another one is, without pickling it.

That is the state which an env carries from one episode to the next, as it was before the last
reset, and the actions since.
"""

import copy
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.envs.spaces import allocate, split_rows, write_row

MOST_STEPS = 100_000  # An episode that never ends must not fill the memory.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Journal:
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env = env
        self._holders: list[tuple[Any, str | None]] | None = None
        self._seed: int | None = None
        self._before_reset: list[Any] = []
        self._was_seeded = False
        self.actions: list[Any] = []

    def begin_episode(self, seed: int | None) -> None:
        """Call this before the env's reset."""
        if seed is not None:
            self._seed = seed
        self._was_seeded, self._before_reset = seed is not None, self._carried_state()
        self.actions.clear()

    def find_holders(self) -> None:
        """Call this after the env's reset, in the first of which it makes its generators."""
        if self._holders is None or self._was_seeded:
            self._holders = list(_holders_in(self._env))

    def state_dict(self) -> dict[str, Any]:
        space = self._env.action_space
        actions = allocate(space, len(self.actions))
        for row, action in enumerate(self.actions):
            write_row(space, actions, row, action)
        return {
            "seed": self._seed,
            "was_seeded": self._was_seeded,
            "before_reset": self._before_reset,
            "actions": actions,
            "generators": self.generator_states(),
        }

    def rewind(self, state: dict[str, Any]) -> tuple[int | None, list[Any]]:
        """Put the env back to before its last reset. Returns that reset's seed, and the actions that followed."""
        if state["before_reset"]:  # It was not the env's first.
            self._env.reset(seed=state["seed"])  # For whatever else it derives from its seed.
            self._seed, self._holders = state["seed"], list(_holders_in(self._env))
            for (layer, name), own in zip(self._holders, state["before_reset"], strict=True):
                _put(layer, name, own)
        return state["seed"] if state["was_seeded"] else None, split_rows(self._env.action_space, state["actions"])

    def generator_states(self) -> str:
        return repr([_taken(layer, name) for layer, name in self._holders or () if name is not None])

    def _carried_state(self) -> list[Any]:
        return [_taken(layer, name) for layer, name in self._holders or ()]


def _holders_in(env: Any) -> Iterator[tuple[Any, str | None]]:
    """Each generator that the env or a wrapper has as an attribute; and with None, each that has a state dict."""
    while env is not None:
        for name, value in getattr(env, "__dict__", {}).items():
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                yield env, name
        if hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict"):
            yield env, None
        env = env.env if isinstance(env, gym.Wrapper) else None


def _taken(layer: Any, name: str | None) -> Any:
    if name is None:
        return copy.deepcopy(layer.state_dict())
    generator = getattr(layer, name, None)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else None


def _put(layer: Any, name: str | None, state: Any) -> None:
    if name is None:
        layer.load_state_dict(state)
    elif isinstance(generator := getattr(layer, name), np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)
