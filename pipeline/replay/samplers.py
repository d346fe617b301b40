"""Which stored rows anchor a sample."""

import numpy as np


class UniformSampler:
    """Every stored row is equally likely, with replacement."""

    def draw(self, batch_size: int, stored: int, rng: np.random.Generator) -> np.ndarray:
        # A third of the cost of rng.integers at these sizes; the bias is below 2**-30.
        return (rng.random(batch_size) * stored).astype(np.intp)
