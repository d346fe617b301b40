import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from middleware import StepCollector, data_pusher
from pipeline.replay import (
    ArrayStorage,
    DeviceStorage,
    ListStorage,
    NStep,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    Sequence,
)
from tests.support.helpers import Scripted, config, counters, run
from tests.support.replay_model import WRITES, Model, episodes


@pytest.mark.parametrize(
    ("end", "expected"), [("truncated", [2.75, 2.75, 3.5, 5]), ("terminated", [2.75, 1.75, 1.5, 1])]
)
@pytest.mark.parametrize(("envs", "steps", "size"), [(1, 4, 1000), (8, 3, 1000), (8, 1, 1000), (8, 3, 101), (1, 6, 7)])
def test_three_step_targets_stop_at_an_episodes_end(end, expected, envs, steps, size):
    cfg = config(
        "dqn", {"policy.nstep": 3, "policy.gamma": 0.5, "replay.size": size, "policy.collect.n_sample": envs * steps}
    )
    buffer = ReplayBuffer.from_config(cfg)
    run(StepCollector(cfg, Scripted(), counters(*[4] * envs, end=end)), data_pusher(cfg, buffer), steps=8)
    batch = buffer.sample(2000)
    targets = batch.reward + batch.discount * 8 * ~batch.terminated
    assert set(zip(batch.obs[:, 2].tolist(), targets.tolist(), strict=True)) == set(enumerate(expected))
    assert torch.equal(batch.next_obs[:, :2], batch.obs[:, :2])
    assert torch.equal(batch.next_obs[:, 2], (batch.obs[:, 2] + 3).clamp(max=4))


@pytest.mark.parametrize("storage", [ArrayStorage, DeviceStorage, ListStorage])
@given(capacity=st.integers(1, 20), steps=st.integers(2, 4), writes=WRITES)
def test_n_step_windows_match_a_plain_model_under_ragged_writes(storage, capacity, steps, writes):
    model = Model(ReplayBuffer(capacity, storage=storage, unit=NStep(steps, 0.5)))
    for write in writes:
        model.write(write)
    for got in model.buffer.sample(40):
        anchor = model.rows[got.obs]
        window = [row for row in model.rows[got.obs :] if row["env_data_id"] == anchor["env_data_id"]][:steps]
        assert got.reward == sum(row["reward"] * 0.5**index for index, row in enumerate(window))
        assert got.discount == 0.5 ** len(window)
        for name in ("next_obs", "terminated", "truncated", "done"):
            assert got[name] == window[-1][name]


def test_a_new_run_does_not_continue_the_episodes_of_an_old_one():
    cfg = config("dqn", {"policy.nstep": 3, "policy.collect.n_sample": 2})
    buffer = ReplayBuffer.from_config(cfg)
    for _ in range(2):
        run(StepCollector(cfg, Scripted(), counters(9)), data_pusher(cfg, buffer))
    assert set(buffer.sample(99).next_obs[:, 2].tolist()) == {2}
    assert buffer.sample(99).reward.max() < 2


@pytest.mark.parametrize(
    ("unit", "anchor", "numbers", "valid", "learning"),
    [
        (Sequence(4), 3, [3, 4, 4, 4], "1100", "1100"),
        (Sequence(4, boundary="stop"), 3, [1, 2, 3, 4], "1111", "1111"),
        (Sequence(6, boundary="stop"), 3, [0, 1, 2, 3, 4, 4], "111110", "111110"),
        # The episode's last step is still learned from.
        (Sequence(2, burn_in=1, bootstrap=1, boundary="stop"), 4, [2, 3, 4, 4], "1110", "0110"),
        (Sequence(4, boundary="include_reset"), 3, [3, 4, 5, 6], "1111", "1111"),
        (Sequence(4, boundary="include_reset"), 8, [8, 9, 9, 9], "1100", "1100"),
        (Sequence(2, burn_in=2, bootstrap=1), 6, [5, 5, 6, 7, 8], "01111", "00110"),
        (Sequence(3, dilation=2), 1, [1, 3, 4], "110", "110"),
        (Sequence(3, dilation=2, boundary="stop"), 3, [0, 2, 4], "111", "111"),
    ],
)
def test_sequences_worked_by_hand(unit, anchor, numbers, valid, learning):
    buffer = ReplayBuffer(10, sampler=SamplerWithoutReplacement(shuffle=False), unit=unit)
    buffer.extend(episodes(5, 5))
    sample = buffer.sample(10)
    got = sample[sample.sequence_id == anchor]
    assert (got.number.tolist(), got.index.tolist(), set(got.anchor_index.tolist())) == (numbers, numbers, {anchor})
    assert got.step_in_sequence.tolist() == list(range(len(numbers)))
    assert got.validity_mask.tolist() == [each == "1" for each in valid]
    assert got.learning_mask.tolist() == [each == "1" for each in learning]


@given(
    capacity=st.integers(1, 30),
    unit=st.builds(
        Sequence,
        st.integers(1, 4),
        burn_in=st.integers(0, 2),
        bootstrap=st.integers(0, 2),
        dilation=st.integers(1, 2),
        boundary=st.sampled_from(["pad", "stop", "include_reset"]),
        layout=st.just("batch_time"),
    ),
    writes=WRITES,
)
def test_sequences_match_a_plain_model(capacity, unit, writes):
    model = Model(ReplayBuffer(capacity, unit=unit))
    for write in writes:
        model.write(write)
    for got in model.buffer.sample(30):
        (anchor,) = (number for number in model.held if number % capacity == got.anchor_index[0])
        (own,) = (each for each in model.runs(unit.boundary == "include_reset") if anchor in each)
        start = own.index(anchor)
        if unit.boundary == "stop":
            start = max(0, min(start, len(own) - 1 - (unit.length - 1) * unit.dilation))
        places = [start + unit.dilation * step for step in range(-unit.burn_in, unit.length + unit.bootstrap)]
        assert got.number.tolist() == [own[min(max(place, 0), len(own) - 1)] for place in places]
        assert got.validity_mask.tolist() == [0 <= place < len(own) for place in places]


def test_a_sequence_gives_its_anchor_the_largest_error_of_its_real_rows():
    buffer = ReplayBuffer(2, sampler=PrioritizedSampler(), unit=Sequence(3, layout="batch_time"))
    buffer.extend(episodes(2))
    sample = buffer.sample(30)
    buffer.update_priorities(sample, torch.tensor([-2.0, 3, 99]).expand(30, 3))
    assert buffer.priorities([0, 1]).tolist() == [3, 2]
