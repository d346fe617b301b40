"""Builds a buffer's parts again from its stored state."""

from collections.abc import Collection
from typing import Any

import numpy as np

from pipeline.config.schema.options import constructor_options
from pipeline.config.schema.replay import REPLAY_PARTS
from pipeline.data import trees
from pipeline.kernel.errors import UsageError
from pipeline.replay.part import BufferPart
from pipeline.replay.ring import FORMAT_VERSION
from pipeline.replay.samplers.prioritized import PrioritizedSampler
from pipeline.replay.samplers.uniform import ConsumingSampler
from pipeline.replay.storages.tensors import TensorStorage
from pipeline.replay.units import Sequence


def check_version(state: dict[str, Any]) -> None:
    if (version := state.get("format_version", 1)) > FORMAT_VERSION:
        raise UsageError(
            f"The stored replay buffer has format version {version}, and this rlpipe reads up to {FORMAT_VERSION}. "
            "Upgrade rlpipe."
        )


def size_of(state: dict[str, Any]) -> int:
    return int(state["memory"]["notes"]["structure"]["size"])


def parts_of(state: dict[str, Any], without: Collection[str] = ()) -> dict[str, Any]:
    """Build the parts that a state describes, by role. For a state from a file, call this inside `stored_names`."""
    return {role: _part(role, state) for role in REPLAY_PARTS if role not in without}


def parts_for_copying(state: dict[str, Any]) -> dict[str, Any]:
    """Build parts that read a state's rows, priorities and episodes, with stand-ins for its sampler and unit."""
    kind = state["memory"]["notes"]["structure"]["sampler.type"]
    sampler = ConsumingSampler if kind == "consuming" else PrioritizedSampler if "prioritized" in kind else None
    unit = None if state["episodes"] is None else Sequence(1)
    return parts_of(state, without=("sampler", "unit")) | {"sampler": sampler, "unit": unit}


def _part(role: str, state: dict[str, Any]) -> BufferPart:
    registry, key, options = REPLAY_PARTS[role], f"replay.{role}", dict(state["parts"][role])
    cls: type[BufferPart] = registry.find(registry.checked_name(options.pop("type"), key), key)
    options = {name: value for name, value in options.items() if name not in cls.unsaved_options}
    if unknown := sorted(options.keys() - constructor_options(cls).keys()):
        raise UsageError(
            f"The stored buffer's {role} has the option {unknown[0]!r}, which {cls.__name__} does not take."
        )
    if issubclass(cls, TensorStorage) and "data" in constructor_options(cls):
        options["data"] = trees.map_leaves(np.concatenate, state["storage"])
    return cls(**options)
