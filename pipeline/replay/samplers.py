"""Which stored rows anchor a sample."""

import numpy as np

from pipeline.seeding import UniformStream


class UniformSampler:
    """Every stored row is equally likely, with replacement."""

    def draw(self, batch_size: int, stored: int, stream: UniformStream) -> np.ndarray:
        scaled: np.ndarray = stream.take(batch_size) * float(stored)
        return scaled.astype(np.intp)
