"""A tiny dataset file."""

import numpy as np


def d4rl(**changes):
    """Episodes of 3 and 2 steps, the first cut and the second terminated, and the start of a third."""
    columns = dict(
        observations=np.array([0.0, 1, 2, 10, 11, 20, 21])[:, None],
        actions=np.zeros((7, 1)),
        rewards=np.arange(7.0),
        terminals=np.arange(7) == 4,
        timeouts=np.arange(7) == 2,
    )
    np.savez("data.npz", **{name: each for name, each in (columns | changes).items() if each is not None})
    return "data.npz"
