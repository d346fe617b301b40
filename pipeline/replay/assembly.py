"""Picks a buffer's parts, and refuses those that can't work together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.replay import units, writers
from pipeline.replay.episodes import Episodes
from pipeline.replay.part import BufferPart
from pipeline.replay.samplers import prioritized, slices, uniform
from pipeline.replay.samplers.base import Sampler
from pipeline.replay.storages import arrays, lists, tensors
from pipeline.replay.storages.base import Storage

P = TypeVar("P", bound=BufferPart)
GivenPart: TypeAlias = P | Callable[[], P] | None  # An instance, its class, or None for the default.

_CLASSES: dict[str, list[type[BufferPart]]] = {  # The first is the default.
    "storage": [
        arrays.ArrayStorage,
        arrays.MemmapStorage,
        tensors.DeviceStorage,
        tensors.TensorStorage,
        lists.ListStorage,
        lists.LazyStackStorage,
    ],
    "writer": [writers.RoundRobinWriter, writers.MaxValueWriter, writers.ImmutableWriter],
    "sampler": [
        uniform.UniformSampler,
        uniform.SamplerWithoutReplacement,
        uniform.ConsumingSampler,
        prioritized.PrioritizedSampler,
        slices.SliceSampler,
        slices.SliceSamplerWithoutReplacement,
        slices.PrioritizedSliceSampler,
        slices.StreamingSliceSampler,
    ],
    "unit": [units.Transition, units.NStep, units.Sequence],
    "episodes": [Episodes],
}
ROLES = tuple(_CLASSES)


def part_from(role: str, settings: Mapping[str, Any]) -> Any:
    """Build a part from its section in a config, or from the result of its `describe`."""
    options = dict(settings)
    kind = options.pop("type", "episodes")
    return next(each for each in _CLASSES[role] if each.kind == kind)(**options)


@dataclass
class BufferParts:
    capacity: int
    storage: Storage
    writer: writers.Writer
    sampler: Sampler
    unit: units.Unit
    episodes: Episodes

    @property
    def follow_episodes(self) -> bool:
        return self.sampler.follows_episodes or self.unit.follows_episodes

    def describe(self) -> dict[str, Any]:
        return {role: getattr(self, role).describe() for role in ROLES}

    def structure(self) -> dict[str, Any]:
        """Return the settings on which the stored arrays depend, by their config keys."""
        is_ring = isinstance(self.writer, writers.RoundRobinWriter)
        sections = {
            "storage": {"type": "array"} if self.storage.can_be_shared else {"type": self.storage.describe()["type"]},
            "writer": self.writer.describe() if self.writer.kind == "max_value" else {"type": "round_robin"},
            "sampler": self.sampler.structure(),
            "episodes": self.episodes.describe() if is_ring and self.follow_episodes else {},
        }
        flat = {f"{role}.{key}": value for role, section in sections.items() for key, value in section.items()}
        return {"size": self.capacity, **flat}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Describe how two results of `BufferParts.structure` differ, or return an empty string."""
    keys = [key for key in stored if key in wanted and stored[key] != wanted[key]]
    found = [f"replay.{key} is {wanted[key]!r}, but was {stored[key]!r}" for key in keys]
    if ("episodes.type" in stored) != ("episodes.type" in wanted):
        found.append("of the two, only one has a replay.unit, replay.sampler or policy.nstep that follows episodes")
    return "; ".join(found)


def assemble(size: int | None, given: Mapping[str, object], *, shared: bool, prefetch: int) -> BufferParts:
    chosen = {role: _checked_copy(role, given.get(role)) for role in ROLES}
    parts = BufferParts(_capacity(size, chosen["storage"]), **chosen)
    storage, writer, sampler, unit = parts.storage, parts.writer, parts.sampler, parts.unit
    is_consuming = isinstance(sampler, uniform.ConsumingSampler)
    is_ordered = isinstance(writer, writers.RoundRobinWriter)
    follower = f"replay.sampler={sampler.kind}" if sampler.follows_episodes else f"replay.unit={unit.kind}"
    follower += " (policy.nstep)" if not sampler.follows_episodes and unit.kind == "nstep" else ""
    refusals = [
        (
            parts.follow_episodes and not is_ordered,
            f"replay.writer={writer.kind} loses the order of time, which {follower} needs. Drop one of them.",
        ),
        (
            parts.follow_episodes and is_consuming,
            f"replay.sampler=consuming takes rows out of episodes, which {follower} needs whole. Drop one of them.",
        ),
        (
            is_consuming and writer.kind != "round_robin",
            f"replay.sampler=consuming frees slots for new rows, which replay.writer={writer.kind} would not fill. "
            "Use the round_robin writer.",
        ),
        (
            is_consuming and prefetch,
            "replay.prefetch would use up rows of a consuming sampler that nobody asked for. Set it to 0.",
        ),
        (
            sampler.follows_episodes and isinstance(unit, units.Sequence),
            f"replay.sampler={sampler.kind} and replay.unit=sequence both make runs of steps. Keep one of them.",
        ),
        (
            storage.kind == "lazy_stack" and (sampler.has_time_axis or unit.has_time_axis),
            "replay.storage=lazy_stack gives a list of rows, which has no time axis. Use layout='flat'.",
        ),
        (
            shared and not storage.can_be_shared,
            f"replay.shared: other processes can't see a {storage.kind} storage. Use the array or memmap storage.",
        ),
        (shared and prefetch, "replay.prefetch: its thread does not follow a shared buffer around. Set it to 0."),
        (
            parts.capacity == lists.UNBOUNDED and (sampler.keeps_index or parts.follow_episodes or not is_ordered),
            "replay.size: these parts keep an entry for each slot, so the buffer needs a size.",
        ),
    ]
    for applies, message in refusals:
        if applies:
            raise ConfigError(message)
    if is_consuming:
        parts.writer = writers.RefillWriter(writer.track_generations)
    return parts


def _checked_copy(role: str, given: object) -> Any:
    part = _CLASSES[role][0]() if given is None else given() if callable(given) else given
    if not isinstance(part, (*_CLASSES[role], writers.RefillWriter) if role == "writer" else tuple(_CLASSES[role])):
        names = ", ".join(each.__name__ for each in _CLASSES[role])
        raise UsageError(f"ReplayBuffer: {role}= takes one of {names}, but got {given!r}.")
    assert isinstance(part, BufferPart)
    return part.unused_copy()


def _capacity(size: Any, storage: Storage) -> int:
    if isinstance(storage, tensors.TensorStorage):
        if size not in (None, len(storage.data)):
            raise UsageError(f"The size is {size}, but the TensorStorage has {len(storage.data)} rows. Leave it out.")
        return len(storage.data)
    if size is None and isinstance(storage, lists.ItemStorage):
        return lists.UNBOUNDED
    if not hasattr(size, "__int__") or not 1 <= size <= lists.UNBOUNDED or size != int(size):
        raise UsageError(f"A replay buffer's size is a whole number of rows above 0, but got {size!r}.")
    return int(size)
