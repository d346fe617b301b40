"""Action masks. A flat one has a flag for each value of each discrete choice in the action space, in order."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.spaces import Space, children, is_composite, leaf_spaces
from pipeline.kernel.errors import ConfigError, UsageError

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def choice_sizes(space: Space) -> list[int]:
    """How many values each discrete choice has."""
    sizes: list[int] = []
    for leaf in leaf_spaces(space):
        if isinstance(leaf, spaces.MultiBinary):
            sizes += [2] * int(np.prod(leaf.shape))
        elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            sizes += np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()
    return sizes


def flat_mask(space: Space, mask: Any, rows: int | None = None) -> np.ndarray:
    """[rows, flags] from a mask that is flat or nested like the space; without `rows`, [flags] from a single one.

    A part that is None or missing allows everything.
    """
    leading, flags = () if rows is None else (rows,), sum(choice_sizes(space))
    if mask is None or not flags:
        return np.ones((*leading, flags), bool)
    if isinstance(mask, tuple) and not all(map(np.isscalar, mask)):
        mask = {str(position): part for position, part in enumerate(mask)}
    if isinstance(mask, Mapping):
        choices = [(position, spaces.Discrete(size)) for position, size in enumerate(choice_sizes(space))]
        parts = dict(children(space) if is_composite(space) else choices)
        given = {str(key): part for key, part in mask.items()}
        if unknown := given.keys() - set(map(str, parts)):
            raise UsageError(f"The action mask has the part {min(unknown)!r}, which {space} lacks.")
        return np.concatenate([flat_mask(part, given.get(str(key)), rows) for key, part in parts.items()], axis=-1)
    array = np.asarray(mask, bool)
    if array.size != flags * (1 if rows is None else rows):
        raise UsageError(
            f"A mask has one flag for each Discrete action, so {space} takes {flags}, but this one has the shape "
            f"{array.shape[len(leading) :]}. If it is no action mask, set policy.action_mask=None."
        )
    return array.reshape(*leading, flags)


class MaskPlace:
    """Where in an observation the mask is: in the part that is named `key`, at any depth.

    Each part of a Dict or Tuple action may instead have its own, in the observation's part of the same name.
    """

    def __init__(self, key: str | None, observation_space: Space, action_space: Space) -> None:
        paths = list(_paths_to(key, observation_space)) if choice_sizes(action_space) else []
        parts = {(name, key) for name, _ in children(action_space)} if is_composite(action_space) else set()
        self._is_per_part = not parts.isdisjoint(paths)
        self.paths = [path for path in paths if path in parts] if self._is_per_part else paths
        if len(paths) > 1 and not self._is_per_part:
            named = ", ".join(".".join(map(str, path)) for path in paths)
            raise ConfigError(
                f"policy.action_mask: the observation has several parts named {key!r}: "
                f"{named}. Join them in one, or set policy.action_mask=None."
            )

    def read(self, obs: Any) -> Any:
        """From one observation or from columns of them. None if it has no mask."""
        found = {str(path[0]): reduce(_part_of, path, obs) for path in self.paths}
        return found if self._is_per_part else next(iter(found.values()), None)


def _paths_to(key: str | None, space: Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    for name, child in children(space) if is_composite(space) else ():
        yield from [(*path, name)] if name == key else _paths_to(key, child, (*path, name))


def _part_of(obs: Any, name: Any) -> Any:
    return obs[str(name) if isinstance(obs, Mapping) and name not in obs else name]


def empty_choices(mask: np.ndarray, sizes: list[int]) -> np.ndarray:
    """[rows, choices]: where no value is allowed."""
    return ~np.logical_or.reduceat(mask, np.cumsum([0, *sizes[:-1]]), axis=-1)


def check_allows_some(mask: np.ndarray, sizes: list[int]) -> np.ndarray:
    if empty_choices(mask, sizes).any():
        raise UsageError(
            "The action mask allows no action. At least one flag of each choice must be true: "
            "where nothing is legal, end the episode or allow a no-op."
        )
    return mask


def sample_allowed(space: Space, mask: np.ndarray) -> Any:
    """A random member of the space that this one flat mask allows, drawn from the space's own generators."""
    return _sampled(space, iter(np.split(mask, np.cumsum(choice_sizes(space))[:-1])))


def _sampled(space: Any, flags: Iterator[np.ndarray]) -> Any:
    if is_composite(space):
        parts = {key: _sampled(child, flags) for key, child in children(space)}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if not isinstance(space, DISCRETE_SPACES):
        return space.sample()
    codes = [space.np_random.choice(np.flatnonzero(next(flags))) for _ in choice_sizes(space)]
    return (np.reshape(codes, space.shape or ()) + getattr(space, "start", 0)).astype(space.dtype)[()]
