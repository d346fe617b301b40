"""Recognises the plain data and the random streams that an attribute may hold, and puts saved ones back."""

import copy
import random
from collections import deque, namedtuple
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.data.spaces import leaf_spaces

RANDOM_STREAMS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator, Space)
_SCALAR = bool | int | float | str | np.number | np.bool_ | None
_NAMED_TUPLE = "$namedtuple"


def is_plain(value: object) -> bool:
    """Tell whether a value is made of numbers and strings alone."""
    if isinstance(value, list | tuple | deque | dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _SCALAR)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | Batch) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def is_data(value: object) -> bool:
    """Tell whether a value is made of numbers, strings, tensors and arrays alone."""
    if isinstance(value, list | tuple | deque | dict):
        return all(map(is_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _SCALAR) or is_array(value)


def fields_of(value: object) -> dict[str, object]:
    """Return an object's attributes, also those in its slots."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def storable(data: Any) -> object:
    """Give the named tuples in the data a form in which a checkpoint keeps their fields' names."""
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return {_NAMED_TUPLE: [list(data._fields), list(map(storable, data))]}
    return _mapped(storable, data)


def refilled(present: Any, data: Any) -> object:
    """Put saved data into the present object where it fits, because optimizers and others may refer to that."""
    if isinstance(data, dict) and _NAMED_TUPLE in data:
        fields, items = data[_NAMED_TUPLE]
        kind = type(present) if hasattr(present, "_fields") else _named_tuple(*fields)
        return kind(*_refilled_items(present, items))
    if isinstance(present, Tensor) and isinstance(data, Tensor):
        if present.shape != data.shape or present.dtype != data.dtype:
            return data.to(present.device, copy=True)
        present.data.copy_(data)
    elif isinstance(present, dict) and isinstance(data, dict):
        items = {key: refilled(present.get(key), each) for key, each in data.items()}
        present.clear()
        present.update(items)
    elif isinstance(present, list) and isinstance(data, list):
        present[:] = _refilled_items(present, data)
    elif isinstance(present, np.ndarray) and np.shape(data) == present.shape and present.flags.writeable:
        present[...] = data
    elif isinstance(data, tuple):
        return tuple(_refilled_items(present, data))
    elif isinstance(data, list | deque | dict):
        return _mapped(lambda each: refilled(None, each), data)
    else:
        return data.detach().clone() if isinstance(data, Tensor) else copy.deepcopy(data)
    return present


def random_state(stream: Any) -> object:
    if isinstance(stream, Space):
        return [random_state(leaf.np_random) for leaf in leaf_spaces(stream)]
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    return stream.getstate() if isinstance(stream, random.Random) else stream.get_state()


def set_random_state(stream: Any, state: Any) -> None:
    if isinstance(stream, Space):
        for leaf, each in zip(leaf_spaces(stream), state, strict=True):
            set_random_state(leaf.np_random, each)
    elif isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    else:
        (stream.setstate if isinstance(stream, random.Random) else stream.set_state)(state)


def _refilled_items(present: object, items: Any) -> list[object]:
    old = present if isinstance(present, list | tuple) else ()
    return [refilled(old[at] if at < len(old) else None, each) for at, each in enumerate(items)]


def _mapped(function: Any, data: Any) -> object:
    """Apply the function to each item of a container, and return a container of the same kind."""
    if isinstance(data, dict):
        result = copy.copy(data)
        dict.update(result, {key: function(each) for key, each in data.items()})
        return result
    if isinstance(data, deque):
        return deque(map(function, data), data.maxlen)
    return (list if isinstance(data, list) else tuple)(map(function, data)) if isinstance(data, list | tuple) else data


@cache
def _named_tuple(*fields: str) -> type:
    """Make a stand-in for the user's own class, which a checkpoint can't name."""
    return namedtuple("Row", fields)
