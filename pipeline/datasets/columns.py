"""Picks a dataset's columns by their usual names, reads those, and names the others. All formats pass through here."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.config.sizes import shortage
from pipeline.data.trees import Columns, Tree
from pipeline.kernel.errors import UsageError
from pipeline.system.memory import available_memory

_OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
_TERMINALS = ("terminals", "terminal", "terminated", "terminations", "termination", "is_terminal", "terminateds")
_TIMEOUTS = ("timeouts", "timeout", "truncated", "truncations", "truncation", "truncateds", "timelimit_truncated")
_NEXT_FORMS = ("next_{}", "{}_next", "new_{}", "next{}")
# The usual names of each column, under D4RL's. Of several in one dataset, the first listed is used.
# TorchRL and LeRobot keep a step's outcome under `next`.
NAMES = {
    "observations": _OBSERVATIONS,
    "actions": ("actions", "action", "act", "acts"),
    "rewards": ("rewards", "next_reward", "reward", "rew", "rews"),
    "terminals": ("terminals", "next_terminated", *_TERMINALS[1:]),
    "timeouts": ("timeouts", "next_truncated", *_TIMEOUTS[1:]),
    "next_observations": tuple(form.format(name) for name in _OBSERVATIONS for form in _NEXT_FORMS),
    "action_masks": ("action_masks", "action_mask"),
    "next_action_masks": ("next_action_masks", "next_action_mask"),
    "dones": ("next_done", "dones", "done"),
    "episode_starts": ("episode_starts", "episode_start", "is_first"),
    "episode_ends": ("is_last",),
    "episode": ("episode", "episode_id", "episode_ids", "episode_index", "episodes", "eps_id", "traj_id", "traj_ids"),
    "step": ("step", "step_id", "step_index", "timestep", "time_step", "frame_index", "t"),
    "env": ("env_index", "env_idx", "env_id", "env"),
    "env_data_id": ("env_data_id",),
}
_VECTORS = ("observations", "next_observations", "actions", "action_masks", "next_action_masks")
_LONGEST_FIRST = sorted(((name, role) for role in NAMES for name in NAMES[role]), key=lambda each: -len(each[0]))
_NUMBERED = re.compile(r"(.*?)[ _-]?[\[(]?(\d+)[\])]?")
_TRAILING_NEXT = re.compile(r"[-\s._]next$", re.IGNORECASE)
_MOST_NAMED = 12


class StoredColumn(NamedTuple):
    """A column that is read only if it is used."""

    nbytes: int  # What it takes once it is read, as far as that is known before.
    read: Callable[[], Tree]


class _Place(NamedTuple):
    """Where a stored column belongs."""

    role: str
    rank: int  # Of its name among the role's.
    path: tuple[str, ...]  # The part of a Dict or Tuple space.
    element: int | str | None  # Its number or name within a vector.


def in_memory(column: Tree) -> StoredColumn:
    return StoredColumn(0, lambda: column)


def role_of(name: str) -> str | None:
    """Return D4RL's name for what a table's column of this name holds, if it is a usual one."""
    return place.role if (place := _place_of(name, is_table=True)) else None


def read_columns(stored: Mapping[str, StoredColumn], warn: Callable[[str], None], *, is_table: bool) -> Columns:
    """Read the columns that have a use, under the keys of `NAMES`. In a table, a vector may span several."""
    places = _chosen(_with_trailing_next({name: place for name in stored if (place := _place_of(name, is_table))}))
    if not any(place.role == "episode" for place in places.values()):  # Then `t` or `step` may as well be a clock.
        places = {name: place for name, place in places.items() if place.role != "step" or _restarts(stored[name])}
    if unused := [name for name in stored if name not in places]:
        warn(f"these columns are not used: {listed(unused)}.")
    size = sum(stored[name].nbytes for name in places) * 3 // 2  # Its observations are copied at least once.
    if size > (free := available_memory()):
        largest = max(places, key=lambda name: stored[name].nbytes)
        raise UsageError(f"{shortage('its columns', size, free)} The largest is {largest!r}. Use a part of it.")
    leaves: dict[tuple[str, ...], dict[int | str | None, str]] = defaultdict(dict)
    for name, place in places.items():
        if (other := leaves[place.role, *place.path].setdefault(place.element, name)) != name:
            raise UsageError(f"the columns {other!r} and {name!r} mean the same. Remove one.")
    columns: Columns = {}
    for path, names in leaves.items():
        order = _in_order(names, leaves.get((path[0].removeprefix("next_"), *path[1:]), names))
        if isinstance(next(iter(names)), str) and len(order) > 1 and not path[0].startswith("next_"):
            warn(f"{listed(order)} are read as one vector, in this order.")
        read = [stored[name].read() for name in order]
        if len(path) == 1 and len(order) > 1 and isinstance(next(iter(names)), int):
            has_arrays = any(np.prod(np.shape(part)[1:]) > 1 for part in read)
            may_be_pair = path == ("observations",) and not any(each[0] == "next_observations" for each in leaves)
            if may_be_pair and (has_arrays or not is_table) and _second_follows_first(read):
                warn(f"{order[0]!r} is read as the observation, and {order[1]!r} as the next one.")
                columns["observations"], columns["next_observations"] = read
                continue
            if has_arrays:
                raise UsageError(
                    f"the numbered columns {listed(order)} hold arrays, so they are not the elements of one vector. "
                    f"Name an observation and the next one 'obs' and 'next_obs', and parts as in '{path[0]}/position'."
                )
        holder = columns
        for parent in path[:-1]:
            if not isinstance(holder := holder.setdefault(parent, {}), dict):
                raise UsageError(f"the column {order[0]!r} is a part of another that is given whole. Remove one.")
        holder[path[-1]] = read[0] if None in names else _side_by_side(order, read)
    return columns


def listed(names: Iterable[str]) -> str:
    """List names for a message, with a large group such as D4RL's `metadata` as `metadata/*`."""
    names = list(names)
    if len(names) > _MOST_NAMED:
        groups = {name: re.sub(r"(?<=/).*|\d+\]?$", "*", name, count=1) for name in names}
        sizes = Counter(groups.values())
        names = list(dict.fromkeys(group if sizes[group] > 3 else name for name, group in groups.items()))
    return ", ".join(map(repr, names))


def _place_of(name: str, is_table: bool) -> _Place | None:
    name = name.strip()
    plain = re.sub(r"[-\s./]", "_", name).lower()
    found = [each for each in _LONGEST_FIRST if re.match(rf"{each[0]}(?![a-z])", plain)]
    if not found:
        return None
    usual, role = found[0]
    rank, rest = NAMES[role].index(usual), name[len(usual) :]
    if not rest:
        return _Place(role, rank, (), None)
    if role not in _VECTORS:
        return None
    numbered = _NUMBERED.fullmatch(rest)
    if numbered and numbered[1] in (("", ".", "/") if is_table else ("",)):
        return _Place(role, rank, (), int(numbered[2]))
    if rest[0] in "./":
        part, element = (numbered[1], int(numbered[2])) if numbered and is_table else (rest, None)
        return _Place(role, rank, tuple(filter(None, part[1:].split(rest[0]))), element)
    return _Place(role, rank, (), rest[1:]) if is_table else None


def _with_trailing_next(places: dict[str, _Place]) -> dict[str, _Place]:
    """Take `obs_x_next` for the next value of `obs_x`, unless other columns hold the next observation."""
    observed = {name.strip(): place for name, place in places.items() if place.role == "observations"}
    following = {
        name: observed[base]._replace(role="next_observations")
        for name in places
        if (base := _TRAILING_NEXT.sub("", name.strip())) != name.strip() and base in observed
    }
    # A Dict may well have the parts `piece` and `piece_next` among others.
    are_parts = any(place.path for place in following.values()) and 2 * len(following) < len(observed)
    return (
        places if are_parts or any(each.role == "next_observations" for each in places.values()) else places | following
    )


def _restarts(column: StoredColumn) -> bool:
    """Tell whether a column counts up and starts over, as the steps of episodes do."""
    try:
        steps = column.read() if column.nbytes < available_memory() else None
    except UsageError:  # It may hold dates.
        return False
    if not isinstance(steps, np.ndarray) or steps.dtype.kind not in "iuf" or not np.isfinite(steps).all():
        return False
    falls = steps.reshape(-1)[1:] < steps.reshape(-1)[:-1]
    return bool(falls.any() and falls.mean() <= 0.5)


def _second_follows_first(parts: Sequence[Tree]) -> bool:
    """Tell whether there are two arrays, and most rows of the second are the first's next row."""
    if len(parts) != 2 or np.shape(parts[0]) != np.shape(parts[1]) or np.shape(parts[0])[:1] < (2,):
        return False
    first, second = (part.reshape(len(part), -1) for part in parts)
    return bool((second[:-1] == first[1:]).all(axis=1).mean() > 0.5 and (first != second).any())


def _chosen(places: Mapping[str, _Place]) -> dict[str, _Place]:
    """Keep one form of each role. So beside `action` or `action_0`, `action_prob` is no element of the action."""

    def form(place: _Place) -> tuple[bool, int, bool, bool]:
        return (
            isinstance(place.element, str),
            place.rank,
            bool(place.path),
            not place.path and place.element is not None,
        )

    best = {role: min((form(each) for each in places.values() if each.role == role), default=None) for role in NAMES}
    return {name: place for name, place in places.items() if form(place) == best[place.role]}


def _in_order(names: Mapping[int | str | None, str], like: Mapping[int | str | None, str]) -> list[str]:
    """Order a vector's columns: by their numbers, or else as the elements of `like` are."""
    if None in names and len(names) > 1:
        raise UsageError(f"the column {names[None]!r} is given both whole and by its elements. Remove one.")
    numbers = sorted(each for each in names if isinstance(each, int))
    if not numbers:
        if names.keys() != like.keys() and None not in (*names, *like):
            raise UsageError(f"the columns {listed(names.values())} do not match {listed(like.values())}.")
        return [names[each] for each in (like if names.keys() == like.keys() else names)]
    for expected, number in enumerate(numbers, min(numbers[0], 1)):
        if number != expected:
            raise UsageError(f"the column before {names[number]!r}, with the number {expected}, is missing.")
    return [names[number] for number in numbers]


def _side_by_side(names: Sequence[str], parts: Sequence[np.ndarray]) -> np.ndarray:
    for name, part in zip(names, parts, strict=True):
        check_numbers(name, part)
        if not part.ndim or len(part) != len(parts[0]):
            raise UsageError(f"the columns {names[0]!r} and {name!r} differ in their number of rows.")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def is_text(column: np.ndarray) -> bool:
    return column.dtype.kind in "US" or (column.size > 0 and isinstance(column.flat[0], str | bytes))


def check_numbers(name: str, column: np.ndarray) -> None:
    if is_text(column):
        raise UsageError(f"the column {name!r} holds text, such as {str(column.flat[0])[:40]!r}. Give it numbers.")
    if column.dtype.kind not in "biuf":
        raise UsageError(f"the column {name!r} is ragged, or holds other things than numbers.")
