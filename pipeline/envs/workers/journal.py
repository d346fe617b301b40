"""Records what it takes to bring a new env to where another one is, without pickling the env.

That is the state which an env carries from one episode to the next, as it was before the last
reset, and the actions since.
"""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from pipeline.data.spaces import allocate, leaf_spaces, split_rows, write_row

MOST_STEPS = 100_000  # An episode that never ends must not fill the memory.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(slots=True)
class _StateSlot:
    """One piece of an env's state: the attribute `name` of `owner`, or with None, the owner's state dict."""

    owner: Any
    name: str | None

    @property
    def is_generator(self) -> bool:
        return self.name is not None and isinstance(getattr(self.owner, self.name, None), _GENERATORS)

    def read(self) -> Any:
        value = self.owner.state_dict() if self.name is None else getattr(self.owner, self.name, None)
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        if isinstance(value, np.random.RandomState):
            return value.get_state(legacy=False)
        return value.getstate() if isinstance(value, random.Random) else copy.deepcopy(value)

    def write(self, state: Any) -> None:
        if self.name is None:
            self.owner.load_state_dict(state)
        elif isinstance(present := getattr(self.owner, self.name), np.random.Generator):
            present.bit_generator.state = state
        elif isinstance(present, np.random.RandomState):
            present.set_state(state)
        elif isinstance(present, random.Random):
            present.setstate(state)
        else:
            setattr(self.owner, self.name, state)


class Journal:
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env = env
        self._slots: list[_StateSlot] | None = None
        self._seed: int | None = None
        self._before_reset: list[Any] = []
        self._was_seeded = False
        self.actions: list[Any] = []

    def begin_episode(self, seed: int | None) -> None:
        """Record the state that the env carries over. Call this before the env's reset."""
        if seed is not None:
            self._seed = seed
        self._was_seeded, self._before_reset = seed is not None, [slot.read() for slot in self._slots or ()]
        self.actions.clear()

    def find_state(self) -> None:
        """Find the state that the env carries over. Call this after its reset, since a seeded one makes generators."""
        if self._slots is None or self._was_seeded:
            self._slots = list(_find_slots(self._env))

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
        if state["before_reset"]:  # That reset was not the env's first.
            self._env.reset(seed=state["seed"])  # The env may derive other things from its seed.
            self._seed, self._slots = state["seed"], list(_find_slots(self._env))
            for slot, saved in zip(self._slots, state["before_reset"], strict=True):
                slot.write(saved)
        return state["seed"] if state["was_seeded"] else None, split_rows(self._env.action_space, state["actions"])

    def generator_states(self) -> str:
        """Describe the env's random generators, for comparison. Those of spaces are shared, so they are left out."""
        own = [slot for slot in self._slots or () if slot.is_generator and not isinstance(slot.owner, gym.Space)]
        return repr([slot.read() for slot in own])

    def lasting_state(self) -> list[Any]:
        """Return the state that the env carries over and that even a seeded reset leaves as it is."""
        return [slot.read() for slot in self._lasting_slots()]

    def load_lasting_state(self, states: list[Any]) -> None:
        for slot, state in zip(self._lasting_slots(), states, strict=True):
            slot.write(state)

    def _lasting_slots(self) -> list[_StateSlot]:
        return [slot for slot in self._slots or () if not slot.is_generator]


def _find_slots(env: Any) -> Iterator[_StateSlot]:
    """Yield the state of the env and its wrappers that is known to carry over from one episode to the next."""
    while env is not None:
        for name, value in getattr(env, "__dict__", {}).items():
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                yield _StateSlot(env, name)
            elif isinstance(value, gym.Space):
                yield from (
                    _StateSlot(leaf, "_np_random") for leaf in leaf_spaces(value) if leaf._np_random is not None
                )
            elif isinstance(value, RunningMeanStd):  # Gymnasium's two normalising wrappers have these.
                yield from (_StateSlot(value, part) for part in ("mean", "var", "count"))
        if isinstance(env, gym.wrappers.NormalizeReward):
            yield _StateSlot(env, "discounted_reward")
        if hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict"):
            yield _StateSlot(env, None)
        env = env.env if isinstance(env, gym.Wrapper) else None
