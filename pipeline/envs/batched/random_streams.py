"""A random stream for each env of a batch, so that an env's episodes depend on its seed and on no other env."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

GOLDEN, MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
Size = int | Sequence[int]


class RandomStreams:
    """Draws a row for every env at once. `streams[i]` is a NumPy generator for env i, seeded as Gymnasium would."""

    def __init__(self, count: int) -> None:
        first = secrets.randbits(31)
        self.seed(range(first, first + count))

    def seed(self, seeds: Sequence[int]) -> None:
        self._seeds = np.array(seeds, np.int64)
        self._keys = _mixed(self._seeds.astype(np.uint64)[:, None])
        self._generators: dict[int, np.random.Generator] = {}
        self._step = self._drawn = 0

    def next_step(self) -> None:
        """Begin a step's numbers. How many the last step drew, as for other envs' resets, has no effect on them."""
        self._step, self._drawn = self._step + 1, 0

    def __getitem__(self, env_id: int) -> np.random.Generator:
        if (env_id := int(env_id)) not in self._generators:
            self._generators[env_id] = np.random.default_rng(self._seeds[env_id])
        return self._generators[env_id]

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = ()) -> np.ndarray:
        """Draw [envs, *size] numbers from low up to high, by SplitMix64 on the seed, the step and a count."""
        shape, counts = self._take_counts(size)
        bits = _mixed(self._keys + counts)
        unit = (bits >> np.uint64(11)).reshape(-1, *shape) * 2.0**-53
        return np.asarray(low + unit * np.subtract(high, low))

    def normal(self, mean: ArrayLike = 0.0, std: ArrayLike = 1.0, size: Size = ()) -> np.ndarray:
        """Draw [envs, *size] normal numbers, by the Box-Muller transform."""
        radius = np.sqrt(-2 * np.log1p(-self.uniform(size=size)))
        return np.asarray(mean + std * radius * np.cos(self.uniform(0, 2 * math.pi, size)))

    def integers(self, low: int, high: int, size: Size = ()) -> np.ndarray:
        """Draw [envs, *size] whole numbers from low up to high, which is left out."""
        return np.asarray(np.floor(self.uniform(low, high, size)), np.int64)

    def state_dict(self) -> dict[str, Any]:
        generators = {env_id: each.bit_generator.state for env_id, each in self._generators.items()}
        return {"seeds": self._seeds, "step": self._step, "drawn": self._drawn, "generators": generators}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed(state["seeds"])
        self._step, self._drawn = state["step"], state["drawn"]
        for env_id, each in state["generators"].items():
            self[env_id].bit_generator.state = each

    def _take_counts(self, size: Size) -> tuple[tuple[int, ...], np.ndarray]:
        """Return the shape of a row of this size, and the hashed counts that its numbers are made from."""
        shape, start = (size,) if isinstance(size, int) else tuple(size), (self._step << 24) + self._drawn
        self._drawn += math.prod(shape)
        return shape, _mixed(np.arange(start, start + math.prod(shape), dtype=np.uint64))


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values + np.uint64(1)) * np.uint64(GOLDEN)
    for shift, factor in zip((30, 27), MIXERS, strict=True):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(values ^ (values >> np.uint64(31)))
