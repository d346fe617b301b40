"""Finds the state of an object that a user wrote among its attributes, so that it needs no `state_dict` of its own."""

import copy
import sys
from collections import deque
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from easydict import EasyDict

from pipeline.data.batch import Batch
from pipeline.envs.manager import EnvManager
from pipeline.kernel.errors import UsageError, log
from pipeline.models.optimizers import Optimizer
from pipeline.policies.common import attribute_values as values
from pipeline.runs.checkpoints.encoding import encode
from pipeline.system.code_locations import is_installed
from pipeline.system.seeding import UniformStream

# How to put a value back, and what was saved of it. Checkpoints hold these, so they must stay plain tuples.
Saved = tuple[Literal["data", "set", "state_dict", "random", "items", "attributes"], Any]
_NOT_FOR_ACTING = (Optimizer, UniformStream, Batch, deque, *values.RANDOM_STREAMS)


class Attributes:
    """Saves and restores an object's attributes, but for the `skipped` ones.

    Numbers and strings are saved only once they differ from what they were when this was made. So one that was copied
    from the config follows an override in a resume, and a counter keeps its count.
    """

    def __init__(self, owner: object, skipped: Container[str] = ()) -> None:
        self._skipped, self._package = skipped, type(owner).__module__.partition(".")[0]
        self._warned, self._changed = set[str](), set[str]()
        own = self._of(owner)
        self._at_first = copy.deepcopy({name: each for name, each in own.items() if values.is_plain(each)})
        self._lengths = {name: len(each) for name, each in own.items() if isinstance(each, list | dict | deque)}

    def state_of(self, owner: object, *, for_acting: bool = False, but: Container[str] = ()) -> dict[str, Saved]:
        """Return each attribute's state. `for_acting` leaves out optimizers, random streams and stored rows."""
        found = {}
        for name, value in self._of(owner).items():
            if name in but or self._is_as_at_first(name, value):
                continue
            saved = self._saved(value, name, for_acting, {id(owner)})
            if saved is not None and self._can_be_restored(name, value, saved):
                found[name] = saved
                self._changed.add(name)  # It may return to its first value, which other nodes must then hear of.
        return found

    def load_into(self, owner: object, states: Mapping[str, Saved], *, is_whole: bool = False) -> None:
        """Put these states back. If they are the `whole` state, numbers that they lack return to their first values."""
        first = {name: ("data", each) for name, each in self._at_first.items() if name not in states}
        unchanged = {name for name in first if self._is_as_at_first(name, getattr(owner, name, None))}
        for name, saved in {**{name: first[name] for name in first.keys() - unchanged if is_whole}, **states}.items():
            present = getattr(owner, name, None)
            if (loaded := self._loaded(present, saved, name)) is not present:  # type: ignore[arg-type]
                setattr(owner, name, loaded)
        self._changed = {*states} | (set() if is_whole else self._changed)

    def names_with_state_dicts(self, owner: object) -> set[str]:
        return {name for name, each in self._of(owner).items() if isinstance(each, torch.nn.Module | Optimizer)}

    def _of(self, owner: object) -> dict[str, object]:
        found = getattr(owner, "__dict__", {}).items()
        return {name: each for name, each in found if name not in self._skipped and not isinstance(each, EasyDict)}

    def _is_as_at_first(self, name: str, value: object) -> bool:
        is_comparable = name in self._at_first and name not in self._changed and values.is_plain(value)
        return is_comparable and value == self._at_first[name]

    def _saved(self, value: Any, name: str, for_acting: bool, outer: set[int]) -> Saved | None:
        if id(value) in outer or isinstance(value, type | EasyDict | EnvManager):
            return None
        if for_acting and isinstance(value, _NOT_FOR_ACTING):
            return None
        if isinstance(value, values.RANDOM_STREAMS):
            return "random", values.random_state(value)
        if values.is_data(value):
            return "data", values.storable(value)
        if isinstance(value, set) and values.is_plain(list(value)):
            return "set", sorted(value, key=repr)
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            return "state_dict", value.state_dict()
        children: Mapping[Any, object]
        if isinstance(value, Mapping | list | tuple | deque):
            kind, children = "items", dict(value if isinstance(value, Mapping) else enumerate(value))
        elif self._may_open(value):
            kind, children = "attributes", values.fields_of(value)
        else:
            if not _is_rlpipes_or_pythons(value) and any(map(values.is_array, values.fields_of(value).values())):
                self._warn(name, f"It holds a {type(value).__name__}, which has no state_dict and load_state_dict.")
            return None
        states = {key: self._saved(child, name, for_acting, outer | {id(value)}) for key, child in children.items()}
        states = {key: each for key, each in states.items() if each is not None}
        return (kind, states) if states else None  # type: ignore[return-value]

    def _loaded(self, present: Any, saved: Saved, name: str) -> object:
        kind, state = saved
        if kind in ("data", "set"):
            return values.refilled(present, set(state) if kind == "set" else state)
        if present is None or (kind == "items" and not isinstance(present, Mapping) and len(present) <= max(state)):
            log.warning(
                "The policy's %s is not restored, because it does not exist yet. Make it with the policy.", name
            )
        elif kind == "state_dict":
            present.load_state_dict(state)
        elif kind == "random":
            values.set_random_state(present, state)
        elif kind == "attributes" and self._may_open(present):
            for key, each in state.items():
                object.__setattr__(present, key, self._loaded(getattr(present, key, None), each, name))
        elif kind == "items":
            for key, each in state.items():
                item = present.get(key) if isinstance(present, Mapping) else present[key]
                if (loaded := self._loaded(item, each, name)) is not item and not isinstance(present, tuple):
                    present[key] = loaded
        return present

    def _may_open(self, value: object) -> bool:
        """Tell whether an object's fields are ours to set: it is the user's own, or a library's that is only data."""
        if _is_rlpipes_or_pythons(value):
            return type(value).__name__ == "SimpleNamespace"
        module = type(value).__module__
        is_users = module.partition(".")[0] == self._package or not any(map(is_installed, _files_of(module)))
        return is_users or all(map(values.is_data, values.fields_of(value).values()))

    def _can_be_restored(self, name: str, value: Any, saved: Saved) -> bool:
        if saved[0] == "items" and len(value) > self._lengths.get(name, len(value)):
            self._warn(name, "It has grown by objects that only your code can build. Keep tuples or dicts in it.")
            return False
        try:
            encode(saved[1], {}, name)
        except UsageError as error:
            self._warn(name, str(error))
            return False
        return True

    def _warn(self, name: str, problem: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("The policy's %s is not saved, so a resumed run will lack it. %s", name, problem)


def _is_rlpipes_or_pythons(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("pipeline", "middleware")


def _files_of(module: str) -> list[Path]:
    file = getattr(sys.modules.get(module), "__file__", None)
    return [Path(file)] if file else []
