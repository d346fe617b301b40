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
from gymnasium.wrappers.utils import RunningMeanStd

from pipeline.data.spaces import allocate, leaf_spaces, split_rows, write_row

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
        """Not those of spaces, on which others than the env may draw."""
        own = [each for each in self._holders or () if _is_generator(*each) and not isinstance(each[0], gym.Space)]
        return repr([_taken(*each) for each in own])

    def lasting_state(self) -> list[Any]:
        """What the env carries over now, and a seeded reset does not set anew."""
        return [_taken(*each) for each in self._holders or () if not _is_generator(*each)]

    def load_lasting_state(self, states: list[Any]) -> None:
        for holder, state in zip(
            [each for each in self._holders or () if not _is_generator(*each)], states, strict=True
        ):
            _put(*holder, state)

    def _carried_state(self) -> list[Any]:
        return [_taken(layer, name) for layer, name in self._holders or ()]


def _holders_in(env: Any) -> Iterator[tuple[Any, str | None]]:
    """Each attribute of the env and its wrappers that is known to carry over; and with None, each state dict."""
    while env is not None:
        for name, value in getattr(env, "__dict__", {}).items():
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                yield env, name
            elif isinstance(value, gym.Space):
                yield from ((each, "_np_random") for each in leaf_spaces(value) if each._np_random is not None)
            elif isinstance(value, RunningMeanStd):  # Of Gymnasium's two normalising wrappers.
                yield from ((value, part) for part in ("mean", "var", "count"))
        if isinstance(env, gym.wrappers.NormalizeReward):
            yield env, "discounted_reward"
        if hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict"):
            yield env, None
        env = env.env if isinstance(env, gym.Wrapper) else None


def _is_generator(layer: Any, name: str | None) -> bool:
    return name is not None and isinstance(getattr(layer, name, None), _GENERATORS)


def _taken(layer: Any, name: str | None) -> Any:
    value = layer.state_dict() if name is None else getattr(layer, name, None)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if isinstance(value, random.Random) else copy.deepcopy(value)


def _put(layer: Any, name: str | None, state: Any) -> None:
    if name is None:
        layer.load_state_dict(state)
    elif isinstance(present := getattr(layer, name), np.random.Generator):
        present.bit_generator.state = state
    elif isinstance(present, np.random.RandomState):
        present.set_state(state)
    elif isinstance(present, random.Random):
        present.setstate(state)
    else:
        setattr(layer, name, state)
