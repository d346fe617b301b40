"""A replay buffer's content as plain Python lists, and random histories of writes to hold the real one against it."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import strategies as st

from pipeline import Batch

_ENDINGS = st.sampled_from(["on"] * 6 + ["terminated", "truncated", "dropped"])
# Each write has, for each of three envs, how its rows end. "dropped" starts a new episode without a flag.
WRITES = st.lists(st.tuples(*[st.lists(_ENDINGS, max_size=6)] * 3).filter(any), min_size=1, max_size=6)


def numbered(start, stop, **more):
    numbers = np.arange(start, stop)
    return Batch({"number": numbers, "tree": {"wide": numbers[:, None].repeat(99, 1)}, **more})


def episodes(*lengths, start=0):
    """Rows numbered from `start`, in finished episodes of these lengths."""
    done = np.zeros(sum(lengths), bool)
    done[np.cumsum(lengths) - 1] = True
    return Batch({"number": start + np.arange(len(done)), "done": done, "terminated": done, "truncated": done & False})


class Model:
    def __init__(self, buffer):
        self.buffer, self.rows, self._episodes = buffer, [], [0, 1000, 2000]

    def write(self, endings_by_env):
        first = len(self.rows)
        for env, endings in enumerate(endings_by_env):
            for ending in endings:
                number, done = len(self.rows), ending in ("terminated", "truncated")
                flags = dict(terminated=ending == "terminated", truncated=ending == "truncated", done=done)
                steps = dict(obs=number, next_obs=number + 0.5, reward=float(number))
                self.rows.append(dict(number=number, env=env, env_data_id=self._episodes[env], **steps, **flags))
                self._episodes[env] += ending != "on"
        columns = {name: np.array([row[name] for row in self.rows[first:]]) for name in self.rows[0]}
        self.buffer.extend(Batch(columns), np.cumsum([len(endings) for endings in endings_by_env]) - 1)
        return list(range(first, len(self.rows)))

    @property
    def held(self):
        return list(range(len(self.rows))[-self.buffer.capacity :])

    def runs(self, across_resets=False):
        """The numbers of the held rows, episode by episode."""
        runs = []
        for env in range(3):
            before = None
            for row in (self.rows[number] for number in self.held if self.rows[number]["env"] == env):
                if not (before and (before["env_data_id"] == row["env_data_id"] or (across_resets and before["done"]))):
                    runs.append([])
                runs[-1].append(row["number"])
                before = row
        return runs


def windows_of(run, length, left=0, right=0, strict=True):
    found = [tuple(run[max(0, start) : start + length]) for start in range(-left, len(run) - length + right + 1)]
    return found or ([] if strict else [tuple(run)])


def slices_in(sample):
    """The numbers in each slice of a flat sample."""
    numbers = sample.number[sample.validity_mask].numpy()
    ends = np.flatnonzero(sample.slice_end[sample.validity_mask].numpy()) + 1
    return [tuple(piece.tolist()) for piece in np.split(numbers, ends[:-1])]


def assert_frequencies(drawn, weights):
    """Exactly the weighted items were drawn, each within five standard deviations of its share."""
    counts, total = Counter(drawn), sum(weights.values())
    assert counts.keys() == weights.keys()
    for item, weight in weights.items():
        expected = len(drawn) * weight / total
        assert counts[item] == pytest.approx(expected, abs=5 * expected**0.5)
