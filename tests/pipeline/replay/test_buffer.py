import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from middleware import StepCollector, data_pusher
from pipeline import Batch, UsageError
from pipeline.replay import NStep, ReplayBuffer
from tests.helpers import Scripted, config, counters, run


def numbered(start, stop, **more):
    numbers = np.arange(start, stop)
    return Batch({"number": numbers, "tree": {"wide": numbers[:, None].repeat(99, 1)}, **more})


@given(capacity=st.integers(1, 12), sizes=st.lists(st.integers(0, 30), min_size=1, max_size=8).filter(any))
def test_the_ring_holds_exactly_the_newest_rows(capacity, sizes):
    buffer, total = ReplayBuffer(capacity), 0
    for size in sizes:
        buffer.extend(numbered(total, total + size))
        total += size
    sample = buffer.sample(500)
    assert len(buffer) == min(total, capacity)
    assert set(sample.number.tolist()) == set(range(total)[-capacity:])
    assert torch.equal(sample.tree.wide[:, 98], sample.number)


def test_sampling_is_uniform_and_seeded():
    def draws(seed):
        buffer = ReplayBuffer(10, seed=seed)
        buffer.extend(numbered(0, 4))
        return buffer.sample(40_000).number

    assert (draws(0).bincount() / 40_000).tolist() == pytest.approx([0.25] * 4, abs=0.01)
    assert torch.equal(draws(0), draws(0))
    assert not torch.equal(draws(0), draws(1))


def test_a_sample_is_a_copy():
    buffer = ReplayBuffer(1)
    buffer.extend(numbered(5, 6))
    kept, edited = buffer.sample(1), buffer.sample(1)
    edited.number.zero_()
    assert buffer.sample(1).number.item() == 5
    buffer.extend(numbered(6, 7))
    assert (kept.number.item(), kept.tree.wide[0, 0]) == (5, 5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch({"number": np.arange(2)}), "'tree.wide' is missing"),
        (numbered(0, 2, extra=np.ones(2)), "'extra' is new"),
        (numbered(0, 2, number=np.ones((2, 1), int)), "'number' has rows of shape"),
        (numbered(0, 2, number=np.full(2, 0.5)), "'number' is float64"),
        (numbered(0, 2, tree={"wide": np.ones((1, 99), int)}), "must have 2 rows"),
    ],
)
def test_a_write_that_does_not_match_is_refused_and_changes_nothing(batch, message):
    buffer = ReplayBuffer(2)
    buffer.extend(numbered(7, 9))
    with pytest.raises(UsageError, match=message):
        buffer.extend(batch)
    assert set(buffer.sample(50).number.tolist()) == {7, 8}


def test_sampling_an_empty_buffer_is_explained():
    with pytest.raises(UsageError, match="data_pusher"):
        ReplayBuffer(5).sample(1)


@pytest.mark.parametrize(
    ("end", "expected"), [("truncated", [2.75, 2.75, 3.5, 5]), ("terminated", [2.75, 1.75, 1.5, 1])]
)
@pytest.mark.parametrize(("envs", "steps", "size"), [(1, 4, 1000), (8, 3, 1000), (8, 1, 1000), (8, 3, 101), (1, 6, 7)])
def test_case_4_three_step_targets(end, expected, envs, steps, size):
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


ENDINGS = st.sampled_from(["on", "on", "on", "terminated", "truncated", "dropped"])


@given(
    capacity=st.integers(1, 20),
    steps=st.integers(2, 4),
    writes=st.lists(st.tuples(*[st.lists(ENDINGS, max_size=5)] * 3).filter(any), min_size=1, max_size=6),
)
def test_n_step_windows_match_a_plain_model_under_ragged_writes(capacity, steps, writes):
    buffer = ReplayBuffer(capacity, unit=NStep(steps, 0.5))
    rows, episodes = [], [0, 100, 200]
    for write in writes:
        first = len(rows)
        for env, endings in enumerate(write):
            for ending in endings:
                number = len(rows)
                rows.append(
                    dict(
                        obs=number,
                        next_obs=number + 0.5,
                        reward=float(number),
                        env_data_id=episodes[env],
                        terminated=ending == "terminated",
                        truncated=ending == "truncated",
                        done=ending in ("terminated", "truncated"),
                    )
                )
                episodes[env] += ending != "on"
        columns = {name: np.array([row[name] for row in rows[first:]]) for name in rows[0]}
        buffer.extend(Batch(columns), np.cumsum([len(endings) for endings in write]) - 1)
    for got in buffer.sample(40):
        anchor = rows[got.obs]
        window = [row for row in rows[got.obs :] if row["env_data_id"] == anchor["env_data_id"]][:steps]
        assert got.reward == sum(row["reward"] * 0.5**index for index, row in enumerate(window))
        assert got.discount == 0.5 ** len(window)
        for name in ("next_obs", "terminated", "truncated", "done"):
            assert got[name] == window[-1][name]
