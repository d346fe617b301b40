"""Finds the action mask of an observation or of a stored row."""

import numpy as np
from torch import Tensor

from pipeline.connectors import Connectors, FrameStack
from pipeline.connectors.stages.action_packing import choices_and_dimensions
from pipeline.data import trees
from pipeline.data.batch import Batch, column_names, to_arrays, to_dict
from pipeline.data.masks import MaskPlace, check_allows_some, choice_sizes, empty_choices, flat_mask
from pipeline.data.spaces import Space, allocate
from pipeline.data.trees import Tree

MASK_COLUMNS = {"action_mask": "obs", "next_action_mask": "next_obs"}


class Masks:
    """Reads a policy's action masks from the observation's part that is named `key`, or else from `info[key]`.

    `stacks` counts the frame-stack axes that recorded observations have before each part's own.
    """

    def __init__(self, key: str | None, observation_space: Space, action_space: Space, stacks: int = 0) -> None:
        self._space, self._sizes, self._newest = action_space, choice_sizes(action_space), (slice(None), *[-1] * stacks)
        self._place = MaskPlace(key, observation_space, action_space)
        self.is_in_obs = bool(self._place.paths)
        self.info_key = key if self._sizes and not self.is_in_obs else None
        self._in_obs(allocate(observation_space, 1))  # A mask of the wrong shape is refused now.

    def for_acting(self, obs: Tree, given: np.ndarray | None) -> np.ndarray | None:
        """Return the given mask, or else the observation's. Return None if it rules nothing out."""
        mask = self._in_obs(obs) if given is None else flat_mask(self._space, to_arrays(given), trees.row_count(obs))
        return None if mask is None or mask.all() else check_allows_some(mask, self._sizes)

    def for_valuing(self, obs: Tensor | Batch | Tree, given: np.ndarray | None) -> np.ndarray | None:
        """Return the given mask, or else the observation's. One that allows nothing is taken to allow everything."""
        mask = self._in_obs(to_arrays(obs)) if given is None and self.is_in_obs else given
        return None if mask is None else self._never_empty(mask)

    def for_learning(self, batch: Batch) -> Batch:
        """Give the batch those of the `MASK_COLUMNS` that rule out an action, and drop the others.

        A mask that allows nothing, as at an episode's end, is taken to allow everything.
        """
        if not (self.is_in_obs or self.has_columns(batch)):
            return batch
        columns = to_dict(batch)
        for name, source in MASK_COLUMNS.items():
            mask = columns.pop(name, None)
            if mask is None and source in columns:
                mask = self._in_obs(to_arrays(columns[source]))
            if mask is not None:
                mask = self._never_empty(to_arrays(mask).astype(bool))
                columns |= {} if mask.all() else {name: mask}
        return Batch(columns)

    def has_columns(self, batch: Batch) -> bool:
        return bool(self._sizes) and not column_names(batch).isdisjoint(MASK_COLUMNS)

    def _never_empty(self, mask: np.ndarray) -> np.ndarray:
        return np.asarray(mask | empty_choices(mask, self._sizes).repeat(self._sizes, axis=-1))

    def _in_obs(self, obs: Tree) -> np.ndarray | None:
        if not self.is_in_obs:
            return None
        mask = trees.map_leaves(lambda leaf: leaf[self._newest], self._place.read(obs))
        return flat_mask(self._space, mask, trees.row_count(mask))


def masks_for(key: str | None, connectors: Connectors, action_space: Space) -> Masks:
    """Build a policy's `Masks`. They are off if a user's stage has the network choose among other actions."""
    if choices_and_dimensions(connectors.action_space)[0] != choice_sizes(action_space):
        return Masks(None, connectors.recorded_space, connectors.action_space)
    stacks = sum(isinstance(stage, FrameStack) for stage in connectors.at_collection)
    return Masks(key, connectors.recorded_space, action_space, stacks)
