import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import TrainingError, UsageError
from pipeline.replay import ConsumingSampler, PrioritizedSampler, ReplayBuffer, SamplerWithoutReplacement
from tests.support.replay_model import WRITES, Model, assert_frequencies, numbered

# Writes of so many rows, and samples of so many.
STEPS = st.lists(st.tuples(st.sampled_from(["write", "sample", "sample"]), st.integers(1, 7)), max_size=25)


@given(capacity=st.integers(1, 20), writes=WRITES)
def test_uniform_matches_a_plain_model(capacity, writes):
    model = Model(ReplayBuffer(capacity))
    for write in writes:
        model.write(write)
        assert_frequencies(model.buffer.sample(2000).number.tolist(), dict.fromkeys(model.held, 1))


@pytest.mark.parametrize(("drop_last", "epoch"), [(False, [[0, 1], [2, 3], [4]]), (True, [[0, 1], [2, 3]])])
def test_iteration_without_replacement_is_one_epoch(drop_last, epoch):
    buffer = ReplayBuffer(9, sampler=SamplerWithoutReplacement(shuffle=False, drop_last=drop_last), batch_size=2)
    buffer.extend(numbered(0, 5))
    assert [[batch.number.tolist() for batch in buffer] for _ in range(2)] == [epoch, epoch]
    if drop_last:
        with pytest.raises(UsageError, match="a batch takes 6, but the buffer has 5"):
            buffer.sample(6)


def test_each_epoch_is_shuffled_anew():
    buffer = ReplayBuffer(3, sampler=SamplerWithoutReplacement())
    buffer.extend(numbered(0, 3))
    orders = [tuple(buffer.sample(3).number.tolist()) for _ in range(1200)]
    assert_frequencies(orders, dict.fromkeys([(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)], 1))


@given(capacity=st.integers(1, 20), steps=STEPS)
def test_without_replacement_matches_a_plain_model(capacity, steps):
    buffer, total, waiting = ReplayBuffer(capacity, sampler=SamplerWithoutReplacement()), 0, set()
    for action, count in [("write", 1), *steps]:
        if action == "write":
            buffer.extend(numbered(total, total + count))
            total += count
            held = set(range(total)[-capacity:])
            waiting = (waiting | set(range(total - count, total))) & held
        else:
            drawn = buffer.sample(count).number.tolist()
            assert len(set(drawn) & waiting) == len(drawn) == min(count, len(waiting))
            waiting = waiting - set(drawn) or held


@given(capacity=st.integers(1, 12), most=st.integers(1, 3), steps=STEPS)
def test_consuming_matches_a_plain_model(capacity, most, steps):
    buffer, total, held, retired = ReplayBuffer(capacity, sampler=ConsumingSampler(most)), 0, {}, []
    for action, count in steps:
        if action == "write":
            count = min(count, capacity)
            slots = buffer.extend(numbered(total, total + count)).tolist()
            assert slots[: len(retired)] == retired[:count]
            was_held, retired = len(held), retired[count:]
            held |= {slot: [total + offset, 0] for offset, slot in enumerate(slots)}
            assert len(held) == min(capacity, was_held + count)  # No row goes while a slot is free.
            total += count
        elif held:
            sample = buffer.sample(count)
            assert len(set(sample.index.tolist())) == len(sample) == min(count, len(held))
            for slot, number in zip(sample.index.tolist(), sample.number.tolist(), strict=True):
                assert held[slot][0] == number
                held[slot][1] += 1
                if held[slot][1] == most:
                    del held[slot]
                    retired.append(slot)
        else:
            with pytest.raises(UsageError, match="empty"):
                buffer.sample(count)
        assert len(buffer) == len(held)


def prioritized(priorities, size=10, **options):
    buffer = ReplayBuffer(size, sampler=PrioritizedSampler(**options))
    buffer.update_priorities(buffer.extend(numbered(0, len(priorities))), priorities)
    return buffer


def weights(buffer, rows=3000):
    sample = buffer.sample(rows)
    return [
        weight for _, weight in sorted(set(zip(sample.number.tolist(), sample.priority_weight.tolist(), strict=True)))
    ]


def test_priorities_set_the_frequencies_and_the_importance_weights():
    buffer = prioritized([1, 4, 9, 16], alpha=0.5, beta=1)
    buffer.extend(numbered(4, 5))
    frequencies = buffer.sample(100_000).number.bincount() / 100_000
    assert frequencies.tolist() == pytest.approx([each / 14 for each in (1, 2, 3, 4, 4)], abs=0.01)
    assert weights(buffer) == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 1 / 4])
    for row in (buffer.sample(1) for _ in range(20)):  # Whatever else the batch holds.
        assert row.priority_weight.item() == pytest.approx(1 / min(row.number.item() + 1, 4))


def test_stale_priorities_are_ignored_negative_ones_count_by_size_and_nan_is_refused():
    buffer = prioritized([1, 1], size=2)
    sample = buffer.sample(50)
    buffer.extend(numbered(2, 3))
    buffer.update_priorities(sample, np.where(sample.number == 0, 50.0, -7.0))
    assert buffer.priorities([0, 1]).tolist() == [1, 7]
    for bad, word in ((math.nan, "NaN"), (math.inf, "infinite")):
        with pytest.raises(TrainingError, match=f"priority is {word}"):
            buffer.update_priorities([0, 1], [3, bad])
    assert buffer.priorities([0, 1]).tolist() == [1, 7]
    with pytest.raises(UsageError, match="from 0 to 1"):
        buffer.update_priorities([2], [1])


def test_a_new_row_gets_the_largest_priority_ever_unless_it_brings_its_own():
    buffer = prioritized([1, 2, 4])
    buffer.update_priorities([2], 1)
    assert buffer.priorities(buffer.extend(numbered(3, 4))).tolist() == [4]
    own = ReplayBuffer(4, sampler=PrioritizedSampler(reduction="mean"))
    assert own.priorities(own.extend({"td_error": np.array([[1.0, -3], [0, 1]])})).tolist() == [2, 0.5]
    sample = own.sample(20)
    sample.td_error *= 2
    own.update_priorities(sample)
    assert own.priorities([0, 1]).tolist() == [4, 1]


def test_a_priority_of_zero_does_not_shrink_the_other_weights():
    assert weights(prioritized([0, 1, 4], alpha=1, beta=1)) == pytest.approx([1, 1 / 4])
    assert weights(prioritized([0, 0], alpha=1, beta=1)) == [1, 1]


def test_beta_anneals_and_weights_can_be_relative_to_the_batch():
    buffer = prioritized([1, 16], alpha=1, beta=dict(start=0, end=0.5, steps=100))
    for step, weight in ((0, 1), (50, 0.5), (1000, 0.25)):
        buffer.set_step(step)
        assert weights(buffer) == pytest.approx([1, weight])
    assert weights(prioritized([1e-6, 1, 2], alpha=1, beta=1, normalize="batch"), 50) == pytest.approx([1, 0.5])


@given(capacity=st.integers(1, 40), writes=WRITES, seed=st.integers(0, 99))
def test_prioritized_matches_a_plain_model(capacity, writes, seed):
    model = Model(ReplayBuffer(capacity, sampler=PrioritizedSampler(alpha=0.5, beta=0.7)))
    rng, priority, largest, late = np.random.default_rng(seed), {}, 1.0, None
    for write in writes:
        priority |= dict.fromkeys(model.write(write), largest)
        if late is not None:  # Sampled before this write, so some of its rows may be gone.
            errors = {number: rng.uniform(0.5, 9) * rng.choice([-1, 1]) for number in late.number.tolist()}
            model.buffer.update_priorities(late, [errors[number] for number in late.number.tolist()])
            priority |= {number: abs(error) for number, error in errors.items() if number in model.held}
            largest = max(largest, *(priority[number] for number in model.held))
        q = {number: priority[number] ** 0.5 for number in model.held}
        sample = model.buffer.sample(6000)
        assert_frequencies(sample.number.tolist(), q)
        late = sample[:8]
        assert late.priority_weight.tolist() == pytest.approx(
            [(q[n] / min(q.values())) ** -0.7 for n in late.number.tolist()]
        )


def test_a_deep_tree_finds_the_few_rows_that_have_any_priority():
    buffer, chosen = ReplayBuffer(70_001, sampler=PrioritizedSampler(alpha=1, eps=1e-300)), [0, 4095, 4096, 70_000]
    buffer.update_priorities(buffer.extend({"number": np.arange(70_001)}), 0)
    buffer.update_priorities(chosen, [1, 2, 3, 4])
    assert_frequencies(buffer.sample(5000).number.tolist(), dict(zip(chosen, [1, 2, 3, 4], strict=True)))
