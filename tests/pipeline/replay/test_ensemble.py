import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import UsageError
from pipeline.replay import (
    ImmutableWriter,
    NStep,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayEnsemble,
    SliceSampler,
    TensorStorage,
)
from tests.support.replay_model import WRITES, Model, assert_frequencies, episodes, numbered, slices_in


def dataset(rows, **options):
    return ReplayBuffer(storage=TensorStorage(rows), writer=ImmutableWriter(), **options)


@given(share=st.floats(0.05, 0.95), batch_size=st.integers(1, 9), capacity=st.integers(1, 20), writes=WRITES)
def test_an_ensemble_matches_a_plain_model(share, batch_size, capacity, writes):
    online = Model(ReplayBuffer(capacity))
    steps = dict.fromkeys(["obs", "reward", "next_obs", "terminated"], np.zeros(3))
    ensemble = ReplayEnsemble([online.buffer, dataset(numbered(-3, 0, **steps))], [1 - share, share])
    for write in writes:
        online.write(write)
    assert abs(ensemble.sample(batch_size).member.sum() - share * batch_size) < 1
    expected = dict.fromkeys(online.held, (1 - share) / len(online.held)) | dict.fromkeys([-3, -2, -1], share / 3)
    assert_frequencies(ensemble.sample(9000).number.tolist(), expected)


def test_a_share_below_one_row_holds_on_average_and_the_default_follows_the_lengths():
    ensemble = ReplayEnsemble([dataset(numbered(0, 9)), dataset(numbered(9, 10))])
    assert_frequencies([ensemble.sample(1).number.item() for _ in range(1000)], dict.fromkeys(range(10), 1))
    assert (len(ensemble), ensemble[1, 0].number, ensemble.is_writable) == (10, 9, False)


def test_writes_reach_the_writable_members_and_priorities_their_own():
    members = [ReplayBuffer(4, sampler=PrioritizedSampler()), dataset(numbered(50, 52)), ReplayBuffer(1)]
    ensemble = ReplayEnsemble(members, [2, 1, 1])
    assert not ensemble.can_sample(4)
    ensemble.extend(numbered(1, 3))
    assert (list(map(len, members)), ensemble.can_sample(4)) == ([2, 2, 1], True)
    sample = ensemble.sample(80)
    assert (sample.member.bincount().tolist(), set(sample.priority_weight.tolist())) == ([40, 20, 20], {1})
    ensemble.update_priorities(sample, sample.number * 10)
    assert members[0].priorities([0, 1]).tolist() == [10, 20]


def test_a_write_that_one_member_refuses_reaches_none():
    members = [ReplayBuffer(4), ReplayBuffer(4)]
    members[1].extend({"other": np.ones(1)})
    with pytest.raises(UsageError, match="refused a write"):
        ReplayEnsemble(members).extend(numbered(0, 1))
    assert list(map(len, members)) == [0, 1]


def test_slices_stay_whole_and_an_ensemble_is_saved():
    def built():
        return ReplayEnsemble([dataset(episodes(3, start=at), sampler=SliceSampler(3)) for at in (0, 10)], [1, 2])

    ensemble, other = built(), built()
    assert slices_in(ensemble.sample(9)) == [(0, 1, 2), (10, 11, 12), (10, 11, 12)]
    ensemble.save("saved")
    other.load("saved")
    assert [other.sample(3).number[0] for _ in range(20)] == [ensemble.sample(3).number[0] for _ in range(20)]


def test_members_that_do_not_go_together_are_refused():
    with pytest.raises(UsageError, match="another form"):
        ReplayEnsemble([ReplayBuffer(4), ReplayBuffer(4, unit=NStep(2, 0.9))])
    with pytest.raises(UsageError, match="not all of them have the column 'terminated'"):
        ReplayEnsemble([dataset(episodes(2)), dataset(numbered(0, 2))]).sample(2)
    with pytest.raises(UsageError, match="each of 1 members"):
        ReplayEnsemble([ReplayBuffer(4)], [0.5, 0.5])
    with pytest.raises(UsageError, match="can't hold its share"):
        ReplayEnsemble([ReplayBuffer(9), dataset(numbered(0, 2))], [1, 1], batch_size=8)
