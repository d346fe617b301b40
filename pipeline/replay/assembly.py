"""Picks a buffer's parts, and refuses those that can't work together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pipeline.config.schema.replay import REPLAY_PARTS
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.replay import units, writers
from pipeline.replay.episodes import Episodes
from pipeline.replay.part import BufferPart
from pipeline.replay.samplers import uniform
from pipeline.replay.samplers.base import Sampler
from pipeline.replay.storages import lists, tensors
from pipeline.replay.storages.base import Storage
from pipeline.runs.json_files import as_stored

P = TypeVar("P", bound=BufferPart)
GivenPart: TypeAlias = P | Callable[[], P] | None  # An instance, its class, or None for the default.

ROLES = tuple(REPLAY_PARTS)
_BUILT_IN = "built in"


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
        parts: dict[str, BufferPart] = {role: getattr(self, role) for role in ROLES}
        if not (is_ring and self.follow_episodes):
            del parts["episodes"]
        flat: dict[str, Any] = {"size": self.capacity}
        for role, part in parts.items():
            # Built-in units store nothing, so one may take another's place.
            options = {} if role == "unit" and part.is_built_in() else part.structure()
            flat |= {f"{role}.{key}": value for key, value in options.items()}
            # Without its module, whose name depends on how a script was started.
            flat[role] = _BUILT_IN if part.is_built_in() else type(part).__name__
        return dict(as_stored(flat))


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Describe how two results of `BufferParts.structure` differ, or return an empty string."""
    keys = [key for key in stored if key in wanted and stored[key] != wanted[key]]
    other_classes = tuple(f"{key}." for key in keys if key in ROLES)  # Their options need no mention.
    keys = [key for key in keys if not key.startswith(other_classes)]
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
    follower = (
        f"replay.sampler={sampler.type_name()}" if sampler.follows_episodes else f"replay.unit={unit.type_name()}"
    )
    follower += " (policy.nstep)" if not sampler.follows_episodes and unit.kind == "nstep" else ""
    named_writer = f"replay.writer={writer.type_name()}"
    refusals = [
        (
            parts.follow_episodes and not is_ordered,
            f"{named_writer} loses the order of time, which {follower} needs. Drop one of them.",
        ),
        (
            parts.follow_episodes and is_consuming,
            f"replay.sampler=consuming takes rows out of episodes, which {follower} needs whole. Drop one of them.",
        ),
        (
            is_consuming and writer.type_name() != "round_robin",
            f"replay.sampler=consuming frees slots for new rows, which {named_writer} would not fill. "
            "Use the round_robin writer.",
        ),
        (
            is_consuming and prefetch,
            "replay.prefetch would use up rows of a consuming sampler that nobody asked for. Set it to 0.",
        ),
        (
            sampler.follows_episodes and isinstance(unit, units.Sequence),
            f"{follower} and replay.unit={unit.type_name()} both make runs of steps. Keep one of them.",
        ),
        (
            storage.kind == "lazy_stack" and (sampler.has_time_axis or unit.has_time_axis),
            "replay.storage=lazy_stack gives a list of rows, which has no time axis. Use layout='flat'.",
        ),
        (
            shared and not storage.can_be_shared,
            f"replay.shared: other processes can't see a {storage.type_name()} storage. Use array or memmap.",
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
    registry, key = REPLAY_PARTS[role], f"replay.{role}"
    if given is None:
        given = registry.find(registry.default, key)
    elif isinstance(given, type):
        registry.checked_class(given, given.__name__, key)
    part = given() if callable(given) and not isinstance(given, BufferPart) else given
    if not isinstance(part, BufferPart) or part.role != role:
        names = ", ".join(each.rpartition(":")[2] for each in registry.short_names.values())
        raise UsageError(
            f"ReplayBuffer: {role}= takes one of {names}, or your own {registry.base_class.__name__}, "
            f"but got {given!r}."
        )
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
