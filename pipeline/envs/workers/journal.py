"""Records what it takes to bring a new env to where another one is, without pickling the env.

That is the state which an env carries from one episode to the next, as it was before the last
reset, and the actions since. In a long episode of an env that saves its own state, a snapshot of that state takes the
place of the older actions.
"""

import copy
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from pipeline.data import trees
from pipeline.data.spaces import allocate, is_supported, leaf_spaces, split_rows, write_row
from pipeline.envs.layers import layers_of
from pipeline.envs.scores import UnscaledReturn
from pipeline.envs.statistics import moments_in

_BYTES_OF_AN_OBJECT = 150  # What Python adds to each part of an action that has not been packed.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SIMULATOR_DEPTH = 2  # MinAtar draws from `env.game.random`, and dm_control from `env._env._task._random`.


@dataclass(slots=True)
class _StateSlot:
    """One piece of an env's state: the attribute `name` of `owner`, or with None, the owner's state dict."""

    owner: Any
    name: str | None
    is_in_simulator: bool = False
    is_optional: bool = False  # Older checkpoints lack these slots, which therefore come last.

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


class Snapshot(TypedDict):
    """An env's state in mid-episode, with the episode's length and return so far."""

    length: int
    total: float
    states: list[Any]


class Journal:
    """Keeps `most_steps` of one env's actions at most, in about `most_bytes`; or with None, no actions at all."""

    def __init__(self, env: gym.Env[Any, Any], most_bytes: int | None, most_steps: int) -> None:
        self._env = env
        self._slots: list[_StateSlot] | None = None
        self._seed: int | None = None
        self._before_reset: list[Any] = []
        self._before_first_reset: list[Any] = []
        self._was_seeded = False
        self.actions: list[Any] = []  # The newest. Older ones are packed into arrays, a block at a time.
        self._blocks: list[trees.Tree] = []
        self._snapshot: Snapshot | None = None  # From before the first action that is kept, if that is not the reset.
        self._newest_snapshot: Snapshot | None = None  # From after the last block.
        self.is_outgrown = False

        is_kept = most_bytes is not None and is_supported(env.action_space)
        parts = [leaf.nbytes for _, leaf in trees.leaves(allocate(env.action_space, 1))] if is_kept else [1]
        self._most_steps = min(most_steps, (most_bytes or 0) // max(1, sum(parts)))
        unpacked_steps = (most_bytes or 0) // (sum(parts) + _BYTES_OF_AN_OBJECT * len(parts))
        self._block_steps = min(max(unpacked_steps // 8, 16), 1024)
        self._takes_snapshots = is_kept and _has_state_dict(base := layers_of(env)[0])
        if self._takes_snapshots and getattr(base, "saves_whole_state", False):
            self._most_steps = 0

    def begin_episode(self, seed: int | None) -> int:
        """Record the state that the env carries over, before its reset. Returns how many `actions` may be added."""
        if seed is not None:
            self._seed = seed
        self._was_seeded, self._before_reset = seed is not None, [slot.read() for slot in self._slots or ()]
        if self._slots is None:
            with suppress(Exception):  # An env may have no state to give before it has been reset.
                self._before_first_reset = [slot.read() for slot in _slots_without_generators(self._env)]
        else:
            self._before_first_reset = []
        self.actions.clear()
        self._blocks, self._snapshot, self._newest_snapshot, self.is_outgrown = [], None, None, False
        return self._room(0)

    def make_room(self, length: int, total: float) -> int:
        """Pack the `actions` of an episode that has come this far, and return how many more may be added."""
        if self.is_outgrown:
            return 0
        self._blocks.append(self._packed_actions())
        self.actions.clear()
        if self._takes_snapshots:
            # A block of actions stays, so that playing it again shows whether the snapshot has all the state.
            if self._newest_snapshot is not None and (length >= self._most_steps or self._snapshot is not None):
                self._snapshot, self._blocks = self._newest_snapshot, self._blocks[-1:]
            states = [slot.read() for slot in self._snapshot_slots()]
            self._newest_snapshot = Snapshot(length=length, total=total, states=states)
        elif length >= self._most_steps:
            self._blocks, self.is_outgrown = [], True
        return self._room(length)

    def skip_to(self, snapshot: Snapshot) -> tuple[int, float]:
        """Load a snapshot into the env that has just been reset, and return its length and return."""
        _write_all(self._snapshot_slots(), copy.deepcopy(snapshot["states"]))
        self._snapshot = snapshot
        return snapshot["length"], snapshot["total"]

    def _room(self, length: int) -> int:
        return self._block_steps if self._takes_snapshots else max(0, min(self._block_steps, self._most_steps - length))

    def _packed_actions(self) -> trees.Tree:
        space = self._env.action_space
        packed = allocate(space, len(self.actions))
        if type(packed) is not dict:
            return np.array(self.actions, packed.dtype).reshape(packed.shape)
        for row, action in enumerate(self.actions):
            write_row(space, packed, row, action)
        return packed

    def _snapshot_slots(self) -> list[_StateSlot]:
        counters = {gym.wrappers.TimeLimit: "_elapsed_steps", UnscaledReturn: "_return"}
        within_episode = [
            _StateSlot(each, counters[type(each)]) for each in layers_of(self._env) if type(each) in counters
        ]
        return [*(self._slots or ()), *within_episode]

    def find_state(self) -> None:
        """Find the state that the env carries over. Call this after its reset, since a seeded one makes generators."""
        if self._slots is None or self._was_seeded:
            self._slots = _all_slots(self._env)

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "was_seeded": self._was_seeded,
            "before_reset": self._before_reset,
            "before_first_reset": self._before_first_reset,
            "snapshot": self._snapshot,
            "actions": trees.joined([*self._blocks, self._packed_actions()]),
            "generators": self.generator_states(),
        }

    def rewind(self, state: dict[str, Any]) -> tuple[int | None, list[Any]]:
        """Put the env back to before its last reset. Returns that reset's seed, and the actions that followed."""
        if state["before_reset"]:  # That reset was not the env's first.
            self._env.reset(seed=state["seed"])  # The env may derive other things from its seed.
            self._seed, self._slots = state["seed"], _all_slots(self._env)
            _write_all(self._slots, state["before_reset"])
        elif before := state.get("before_first_reset"):  # The launch has reset the env once already.
            slots = _slots_without_generators(self._env)
            for slot, saved in zip(slots, before, strict=True) if len(slots) == len(before) else ():
                slot.write(saved)
        return state["seed"] if state["was_seeded"] else None, split_rows(self._env.action_space, state["actions"])

    def generator_states(self) -> str:
        """Describe the env's random generators, for comparison. Those of spaces are shared, so they are left out."""
        own = [slot for slot in self._slots or () if slot.is_generator and not isinstance(slot.owner, gym.Space)]
        return repr([slot.read() for slot in own if not slot.is_in_simulator])

    def lasting_state(self) -> list[Any]:
        """Return the state that the env carries over and that even a seeded reset leaves as it is."""
        return [slot.read() for slot in self._lasting_slots()]

    def load_lasting_state(self, states: list[Any]) -> None:
        _write_all(self._lasting_slots(), states)

    def _lasting_slots(self) -> list[_StateSlot]:
        return [slot for slot in self._slots or () if not slot.is_generator]


def _has_state_dict(layer: object) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _slots_without_generators(env: Any) -> list[_StateSlot]:
    return [slot for slot in (*_find_slots(env), *_moment_slots(env)) if not slot.is_generator]


def _all_slots(env: object) -> list[_StateSlot]:
    return [*_find_slots(env), *_simulator_slots(env), *_moment_slots(env)]


def _write_all(slots: list[_StateSlot], states: list[Any]) -> None:
    """Write nothing unless there is a state for each slot, or for each that is not optional."""
    if len(states) != len(slots):
        slots = [slot for slot in slots if not slot.is_optional]
    if len(states) != len(slots):
        raise ValueError(f"The checkpoint has {len(states)} pieces of this env's state, but the env has {len(slots)}.")
    for slot, state in zip(slots, states, strict=True):
        slot.write(state)


def _moment_slots(env: object) -> list[_StateSlot]:
    """Find the moments that are of another class than Gymnasium's, in layers that have no state dict."""
    return [
        _StateSlot(moments, part, is_optional=True)
        for layer in layers_of(env)
        if not _has_state_dict(layer)
        for path, moments in moments_in(layer).items()
        if not isinstance(vars(layer).get(path), RunningMeanStd)
        for part in ("mean", "var", "count")
    ]


def _simulator_slots(env: object) -> list[_StateSlot]:
    """Find the generators in the objects that the env holds, as one does that only adapts a simulator to Gymnasium."""
    slots, owners = [], layers_of(env)[:1]
    seen = {id(each) for each in (*owners, np.random.mtrand._rand, random.random.__self__)}  # type: ignore[attr-defined]
    for depth in range(_SIMULATOR_DEPTH + 1):
        held = [(owner, *item) for owner in owners for item in getattr(owner, "__dict__", {}).items()]
        owners = []
        for owner, name, value in held:
            if id(value) in seen or isinstance(value, type | ModuleType | gym.Space | random.SystemRandom):
                continue
            seen.add(id(value))
            if not isinstance(value, _GENERATORS):
                owners.append(value)
            elif depth:
                slots.append(_StateSlot(owner, name, is_in_simulator=True, is_optional=True))
    return slots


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
        if _has_state_dict(env):
            yield _StateSlot(env, None)
        env = env.env if isinstance(env, gym.Wrapper) else None
