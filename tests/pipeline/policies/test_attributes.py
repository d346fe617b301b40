"""A user's attributes are found, stored and put back."""

from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd

from pipeline.policies.common.attributes import Attributes
from pipeline.runs.checkpoints.encoding import decode, encode

Step = namedtuple("Step", "obs reward")


@dataclass(slots=True)
class Count:
    value: int = 0


class Owner:
    def __init__(self):
        self.pair = (torch.zeros(2, requires_grad=True), torch.zeros(1, requires_grad=True))
        self.steps, self.count, self.moments = deque(maxlen=5), Count(), RunningMeanStd(shape=(2,))
        self.rows, self.rate, self.notes = [], 0.5, SimpleNamespace(seen=set())


def built():
    return (owner := Owner()), Attributes(owner)


def stored(state):
    tensors = {}
    plain = encode(state, tensors)
    return decode(plain, {name: torch.as_tensor(each).detach().clone() for name, each in tensors.items()})


def test_containers_and_objects_come_back_with_their_content_and_their_tensors_stay_the_same_objects():
    (owner, attributes), (fresh, fresh_attributes) = built(), built()
    owner.pair[0].data += 3
    owner.steps.append(Step(np.ones(2), 7.0))
    owner.count.value = 4
    owner.moments.update(np.full((3, 2), 6.0))
    owner.notes.seen.add((1, "a"))
    tensor = fresh.pair[0]
    fresh_attributes.load_into(fresh, stored(attributes.state_of(owner)), is_whole=True)
    assert (fresh.pair[0] is tensor, tensor.tolist()) == (True, [3, 3])
    assert (fresh.steps[0].reward, fresh.steps[0].obs.tolist(), fresh.steps.maxlen) == (7, [1, 1], 5)
    assert (fresh.count, fresh.notes.seen) == (Count(4), {(1, "a")})
    assert fresh.moments.mean.tolist() == pytest.approx([6, 6], abs=1e-3)


def test_a_number_is_saved_once_it_has_changed_and_an_older_state_takes_it_back():
    owner, attributes = built()
    before = stored(attributes.state_of(owner))
    owner.rate = 0.25
    assert ("rate" in before, attributes.state_of(owner)["rate"]) == (False, ("data", 0.25))
    owner.rate = 0.5
    assert attributes.state_of(owner, for_acting=True)["rate"] == ("data", 0.5), "collectors must hear of its return"
    owner.rate = 0.1
    attributes.load_into(owner, before, is_whole=True)
    assert owner.rate == 0.5


def test_what_could_not_be_restored_is_named_once_when_it_is_saved(caplog):
    owner, attributes = built()
    owner.rows.append(Count())
    assert ["rows" in attributes.state_of(owner) for _ in range(2)] == [False, False]
    assert caplog.text.count("The policy's rows is not saved") == 1
