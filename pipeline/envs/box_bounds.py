"""Warns of observations outside their Box. That is no error, since many envs state bounds that they do not keep."""

import numpy as np
from gymnasium import spaces

from pipeline.data import trees
from pipeline.data.spaces import Space, leaves_by_path
from pipeline.envs.timestep import Timestep
from pipeline.envs.validation import first_flagged
from pipeline.kernel.errors import log

_EARLY_STEPS = 16
_STEPS_APART = 251  # A look costs as much as a cheap env's step. A prime falls on every step of the episodes in turn.


class BoundsWatch:
    """Looks at a sample of a manager's steps, and warns once."""

    def __init__(self) -> None:
        self._looks = 0

    def look(self, space: Space, timestep: Timestep) -> int:
        """Check this step, and return how many steps later the next look is due; after a warning, -1 for never."""
        parts = dict(leaves_by_path(space, "obs"))
        for field, rows in trees.leaves(timestep.obs, "obs"):
            box = parts.get(field)
            if not (isinstance(box, spaces.Box) and isinstance(rows, np.ndarray) and rows.shape[1:] == box.shape):
                continue
            if (is_outside := (rows < box.low) | (rows > box.high)).any():
                row = np.argwhere(is_outside)[0, 0]
                name, index, value = first_flagged(field, rows[row], is_outside[row])
                log.warning(
                    "Env %d: %s is %g, outside its Box's bounds of %g to %g. Such values are used as they are. "
                    "If they are meant, widen the observation space.",
                    *(timestep.env_id[row], name, value, box.low[index], box.high[index]),
                )
                return -1
        self._looks += 1
        return 1 if self._looks < _EARLY_STEPS else _STEPS_APART
