"""Finds the state of an object that a user wrote among its attributes, so that it needs no `state_dict` of its own."""

import copy
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Mapping
from typing import Any, Literal

import numpy as np
import torch
from easydict import EasyDict
from gymnasium import Space
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.data.spaces import leaf_spaces
from pipeline.envs.manager import EnvManager
from pipeline.kernel.errors import UsageError, log
from pipeline.models.optimizers import Optimizer
from pipeline.runs.checkpoints.encoding import encode
from pipeline.system.seeding import UniformStream

# How to put a value back, and what was saved of it. Checkpoints hold these, so they must stay plain tuples.
Saved = tuple[Literal["data", "set", "state_dict", "random", "items", "attributes"], Any]
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator, Space)
_SCALAR = bool | int | float | str | np.number | np.bool_ | None
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))


class Attributes:
    """Saves and restores an object's attributes, but for the `skipped` ones.

    Numbers and strings are saved only once they differ from what they were when this was made. So one that was copied
    from the config follows an override in a resume, and a counter keeps its count.
    """

    def __init__(self, owner: object, skipped: Container[str] = ()) -> None:
        self._skipped, self._warned = skipped, set[str]()
        self._at_first = copy.deepcopy(
            {name: each for name, each in self._of(owner).items() if _is_plain(each) and not isinstance(each, EasyDict)}
        )

    def state_of(self, owner: object, *, for_acting: bool = False, but: Container[str] = ()) -> dict[str, Saved]:
        """Return each attribute's state. `for_acting` leaves out optimizers, random streams and stored rows."""
        found = {}
        for name, value in self._of(owner).items():
            if name in but or (name in self._at_first and _is_plain(value) and value == self._at_first[name]):
                continue
            if (saved := _saved(value, for_acting, {id(owner)})) is not None and self._can_be_stored(name, saved):
                found[name] = saved
                self._at_first.pop(name, None)  # It may return to its first value, which other nodes must hear of.
        return found

    def load_into(self, owner: object, states: Mapping[str, Saved]) -> None:
        for name, saved in states.items():
            present = getattr(owner, name, None)
            if (loaded := _loaded(present, saved, name)) is not present:
                setattr(owner, name, loaded)
            self._at_first.pop(name, None)

    def names_with_state_dicts(self, owner: object) -> set[str]:
        return {name for name, each in self._of(owner).items() if isinstance(each, torch.nn.Module | Optimizer)}

    def _of(self, owner: object) -> dict[str, object]:
        return {name: each for name, each in getattr(owner, "__dict__", {}).items() if name not in self._skipped}

    def _can_be_stored(self, name: str, saved: Saved) -> bool:
        try:
            encode(saved[1], {}, name)
        except UsageError as error:
            if name not in self._warned:
                self._warned.add(name)
                log.warning("%s The policy's %s is left out, so a resumed run will lack it.", error, name)
            return False
        return True


def _saved(value: Any, for_acting: bool, outer: set[int]) -> Saved | None:
    if id(value) in outer or isinstance(value, type | EasyDict | EnvManager):
        return None
    if for_acting and isinstance(value, (Optimizer, UniformStream, Batch, deque, *_RANDOM)):
        return None
    if isinstance(value, _RANDOM):
        return "random", _random_state(value)
    if _is_data(value):
        return "data", value
    if isinstance(value, set) and _is_plain(list(value)):
        return "set", sorted(value, key=repr)
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return "state_dict", value.state_dict()
    if isinstance(value, Mapping | list | tuple | deque):
        kind, children = "items", dict(value if isinstance(value, Mapping) else enumerate(value))
    elif _is_users(type(value)):
        kind, children = "attributes", getattr(value, "__dict__", {})
    else:
        return None
    states = {key: _saved(child, for_acting, outer | {id(value)}) for key, child in children.items()}
    states = {key: each for key, each in states.items() if each is not None}
    return (kind, states) if states else None  # type: ignore[return-value]


def _loaded(present: Any, saved: Saved, name: str) -> object:
    kind, state = saved
    if kind in ("data", "set"):
        return _refilled(present, set(state) if kind == "set" else state)
    if present is None or (kind == "items" and not isinstance(present, Mapping) and len(present) <= max(state)):
        log.warning("The policy's %s is not restored, because it does not exist yet. Make it with the policy.", name)
    elif kind == "state_dict":
        present.load_state_dict(state)
    elif kind == "random":
        _set_random_state(present, state)
    elif kind == "attributes" and _is_users(type(present)):
        vars(present).update({key: _loaded(getattr(present, key, None), each, name) for key, each in state.items()})
    elif kind == "items":
        for key, each in state.items():
            item = present.get(key) if isinstance(present, Mapping) else present[key]
            if (loaded := _loaded(item, each, name)) is not item and not isinstance(present, tuple):
                present[key] = loaded
    return present


def _refilled(present: Any, data: Any) -> object:
    """Put the data into the present object where it fits, because optimizers and others may refer to that."""
    if isinstance(present, Tensor) and isinstance(data, Tensor):
        if present.shape != data.shape or present.dtype != data.dtype:
            return data.to(present.device, copy=True)
        present.data.copy_(data)
    elif isinstance(present, dict) and isinstance(data, dict):
        refilled = {key: _refilled(present.get(key), each) for key, each in data.items()}
        present.clear()
        present.update(refilled)
    elif isinstance(present, list) and isinstance(data, list):
        present[:] = [_refilled(present[at] if at < len(present) else None, each) for at, each in enumerate(data)]
    elif isinstance(present, np.ndarray) and np.shape(data) == present.shape and present.flags.writeable:
        present[...] = data
    else:
        return data.detach().clone() if isinstance(data, Tensor) else copy.deepcopy(data)
    return present


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | deque | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _SCALAR)


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple | deque | dict):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _SCALAR | Tensor | Batch) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _is_users(kind: type) -> bool:
    """Tell whether a class comes from neither rlpipe nor a library, whose attributes are not ours to set."""
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("pipeline", "middleware"):
        return kind.__name__ == "SimpleNamespace"
    return not (getattr(sys.modules.get(kind.__module__), "__file__", None) or "").startswith(_LIBRARY_FOLDERS)


def _random_state(stream: Any) -> object:
    if isinstance(stream, Space):
        return [_random_state(leaf.np_random) for leaf in leaf_spaces(stream)]
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    return stream.getstate() if isinstance(stream, random.Random) else stream.get_state()


def _set_random_state(stream: Any, state: Any) -> None:
    if isinstance(stream, Space):
        for leaf, each in zip(leaf_spaces(stream), state, strict=True):
            _set_random_state(leaf.np_random, each)
    elif isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    else:
        (stream.setstate if isinstance(stream, random.Random) else stream.set_state)(state)
