"""What a sampled anchor row expands to."""

from operator import itemgetter

import numpy as np

from pipeline import trees
from pipeline.replay.lanes import Lanes
from pipeline.replay.storages import ArrayStorage
from pipeline.returns import nstep_return
from pipeline.trees import Columns


class Transition:
    """The anchor row as it was stored."""

    steps = 1

    def gather(self, anchors: np.ndarray, storage: ArrayStorage, lanes: Lanes) -> Columns:
        return storage.read(anchors)


class NStep:
    """The anchor joined with the rows that follow it in its episode, `steps` in all at most.

    `reward` becomes their discounted sum, `next_obs` and the end flags are the last one's, and
    `discount` is gamma to the power of their number.
    """

    def __init__(self, steps: int, gamma: float) -> None:
        self.steps = steps
        self.gamma = gamma

    def gather(self, anchors: np.ndarray, storage: ArrayStorage, lanes: Lanes) -> Columns:
        stored = storage.columns
        rows = storage.read(anchors)
        window = np.empty((self.steps, len(anchors)), np.intp)
        valid = np.ones(window.shape, bool)
        window[0] = last = anchors
        for step in range(1, self.steps):
            following = lanes.following(last)
            # The id also ends a window where an episode was dropped without an end flag.
            same_episode = stored["env_data_id"][following] == rows["env_data_id"]
            valid[step] = (following != last) & same_episode & ~(stored["terminated"][last] | stored["truncated"][last])
            window[step] = last = np.where(valid[step], following, last)
        rows["reward"], rows["discount"] = nstep_return(stored["reward"][window], valid, self.gamma)
        for name in ("next_obs", "terminated", "truncated", "done"):
            rows[name] = trees.map_leaves(itemgetter(last), stored[name])
        return rows
