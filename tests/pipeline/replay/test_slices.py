from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import UsageError
from pipeline.replay import (
    Episodes,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
    mark_slice_ends,
)
from tests.support.replay_model import WRITES, Model, assert_frequencies, episodes, slices_in, windows_of

CAPACITIES, LENGTHS, SIDES = st.integers(4, 30), st.integers(1, 4), st.sampled_from([0, 0, 1, 2, 3])


def filled(sampler, *lengths, size=50, **options):
    buffer = ReplayBuffer(size, sampler=sampler, **options)
    buffer.extend(episodes(*lengths))
    return buffer


@pytest.mark.parametrize("sampler", [SliceSampler, PrioritizedSliceSampler])
def test_slices_stay_within_one_episode(sampler):
    drawn = slices_in(filled(sampler(4), 7, 7, size=10).sample(8000))
    assert_frequencies(drawn, {tuple(range(start, start + 4)): 1 for start in range(7, 11)})


@pytest.mark.parametrize("by", ["window", "episode"])
@given(capacity=CAPACITIES, length=LENGTHS, span=st.tuples(SIDES, SIDES), strict=st.booleans(), writes=WRITES)
def test_slices_match_a_plain_model(by, capacity, length, span, strict, writes):
    span = [min(side, length - 1) for side in span]
    model = Model(ReplayBuffer(capacity, sampler=SliceSampler(length, span=span, strict_length=strict, by=by)))
    for write in writes:
        model.write(write)
        expected = Counter()
        for windows in (windows_of(run, length, *span, strict) for run in model.runs()):
            for window in windows:
                expected[window] += 1 if by == "window" else 1 / len(windows)
        if expected:
            assert_frequencies(slices_in(model.buffer.sample(2000 * length)), expected)
        else:
            assert not model.buffer.can_sample(length)
            with pytest.raises(UsageError, match=f"No stored episode has {length} steps"):
                model.buffer.sample(length)


@given(capacity=CAPACITIES, length=LENGTHS, right=SIDES, writes=WRITES)
def test_prioritized_slices_match_a_plain_model(capacity, length, right, writes):
    right = min(right, length - 1)
    model = Model(ReplayBuffer(capacity, sampler=PrioritizedSliceSampler(length, span=(0, right), alpha=1, beta=1)))
    for write in writes:
        numbers = np.array(model.write(write))[-capacity:]
        model.buffer.update_priorities(numbers % capacity, 1 + numbers % 3)
        expected = {window: 1 + window[0] % 3 for run in model.runs() for window in windows_of(run, length, 0, right)}
        if expected:
            sample = model.buffer.sample(2000 * length)
            assert_frequencies(drawn := slices_in(sample), expected)
            weights = [min(expected.values()) / expected[window] for window in drawn for _ in window]
            np.testing.assert_allclose(sample.priority_weight, weights, rtol=1e-5)


@given(capacity=CAPACITIES, length=LENGTHS, count=st.integers(1, 3), writes=WRITES)
def test_slices_without_replacement_match_a_plain_model(capacity, length, count, writes):
    model = Model(ReplayBuffer(capacity, sampler=SliceSamplerWithoutReplacement(length), batch_size=count * length))
    for write in writes:
        model.write(write)
        run_of = {window: run[0] for run in model.runs() for window in windows_of(run, length)}
        if run_of:
            list(model.buffer)  # To the end of the epoch that the write fell into.
            visited = [run_of[window] for batch in model.buffer for window in slices_in(batch)]
            assert sorted(visited) == sorted(set(run_of.values()))


@given(capacity=st.integers(18, 30), length=LENGTHS, count=st.integers(1, 3), writes=WRITES)
def test_streaming_slices_match_a_plain_model(capacity, length, count, writes):
    model, partial, queue = Model(ReplayBuffer(capacity, sampler=StreamingSliceSampler(length))), {}, []
    for write in writes:
        for number in model.write(write):
            window = partial.setdefault(episode := model.rows[number]["env_data_id"], [])
            if window and window[-1] not in model.held:
                window.clear()
            window.append(number)
            if len(window) == length:
                queue.append(tuple(partial.pop(episode)))
        queue = [window for window in queue if window[0] in model.held]
        if possible := {window for run in model.runs() for window in windows_of(run, length)}:
            drawn = slices_in(model.buffer.sample(count * length))
            assert (len(drawn), drawn[: len(queue)]) == (count, queue[:count])
            assert possible.issuperset(drawn)
            queue = queue[count:]


def test_short_slices_come_bare_padded_or_with_a_time_axis():
    assert filled(SliceSampler(4, strict_length=False), 2).sample(8).number.tolist() == [0, 1, 0, 1]
    padded = filled(SliceSampler(4, strict_length=False, pad=True), 2).sample(8)
    assert (padded.number.tolist(), padded.validity_mask.tolist()) == ([0, 1, 1, 1] * 2, [1, 1, 0, 0] * 2)
    grid = filled(SliceSampler(num_slices=2, strict_length=False, layout="batch_time"), 2).sample(8)
    assert (grid.number.tolist(), grid.slice_end.tolist()) == ([[0, 1, 1, 1]] * 2, [[0, 1, 0, 0]] * 2)


def test_with_num_slices_the_length_follows_the_batch_size():
    buffer = filled(SliceSampler(num_slices=100), 2, 3)
    assert set(slices_in(buffer.sample(300))) == {(2, 3, 4)}
    buffer.extend(episodes(2, start=5))
    assert set(slices_in(buffer.sample(200))) == {(0, 1), (2, 3), (3, 4), (5, 6)}


def test_slices_leave_the_flags_alone_unless_asked_to_mark_their_ends():
    plain, marked = (filled(SliceSampler(2), 3, transforms=each).sample(60) for each in ([], [mark_slice_ends]))
    assert not plain.truncated.any()
    assert marked.done.tolist() == [False, True] * 30
    assert marked.truncated.tolist() == ((marked.number == 1) & marked.done).tolist()
    assert marked.terminated.tolist() == (marked.number == 2).tolist()


def test_envs_may_use_the_same_ids():
    buffer = ReplayBuffer(9, sampler=SliceSampler(2))
    for step in range(2):
        buffer.extend({"number": np.array([0, 100]) + step, "env_data_id": np.zeros(2, int)}, [0, 1])
    assert set(slices_in(buffer.sample(200))) == {(0, 1), (100, 101)}


def test_interleaved_rows_are_followed_by_id_and_a_missing_step_splits_them():
    buffer = ReplayBuffer(9, sampler=SliceSampler(2), episodes=Episodes(id_key="id", step_key="step"))
    buffer.extend({"number": np.arange(6), "id": np.array([0, 1] * 3), "step": np.array([0, 0, 1, 1, 2, 3])})
    with pytest.raises(UsageError, match="episode 0 has step 2 after 2"):
        buffer.add({"number": 6, "id": 0, "step": 2})
    assert set(slices_in(buffer.sample(200))) == {(0, 2), (2, 4), (1, 3)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (SliceSampler, "exactly one"),
        (lambda: SliceSampler(2, span=2), "leave nothing"),
        (lambda: SliceSampler(2.5), "whole number"),
        (lambda: PrioritizedSliceSampler(2, span=True), "no first row"),
        (lambda: PrioritizedSliceSampler(2, alpha=-1), "0 or more"),
        (lambda: StreamingSliceSampler(num_slices=2), "needs it"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(UsageError, match=message):
        build()
