import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from middleware import StepCollector, data_pusher
from pipeline import Batch, UsageError
from pipeline.envs import SerialEnvManager
from pipeline.replay import (
    ArrayStorage,
    DeviceStorage,
    LazyStackStorage,
    ListStorage,
    MemmapStorage,
    ReplayBuffer,
    SliceSampler,
    TensorStorage,
)
from pipeline.replay.engine.arena import available_memory
from tests.support.helpers import config, run
from tests.support.replay_model import episodes, numbered, slices_in
from tests.support.toy_envs import Movie

ON_GPU = pytest.param(partial(DeviceStorage, "cuda"), marks=pytest.mark.gpu)


@pytest.mark.parametrize("storage", [ArrayStorage, MemmapStorage, DeviceStorage, ListStorage, ON_GPU])
def test_every_storage_wraps_copies_refuses_and_grows_alike(storage):
    buffer, written = ReplayBuffer(3, storage=storage), numbered(0, 5)
    buffer.extend(written)
    written.tree.wide.zero_()
    buffer[[0]].tree.wide.zero_()
    with pytest.raises(UsageError, match="wide' is missing"):
        buffer.extend({"number": np.arange(2)})
    buffer.add_columns(later := numbered(5, 6, extra=np.ones((1, 2), np.float32)))
    buffer.extend(later)
    held = buffer[[0, 1, 2]]
    assert held.number.tolist() == held.tree.wide[:, 7].tolist() == [3, 4, 5]
    assert held.extra.tolist() == [[0, 0], [0, 0], [1, 1]]


def test_a_list_holds_any_objects_without_a_bound():
    buffer = ReplayBuffer(storage=ListStorage())
    buffer.extend(["a", {1}] * 2000)
    assert (len(buffer), buffer[3999], set(map(str, buffer.sample(40)))) == (4000, {1}, {"a", "{1}"})
    with pytest.raises(UsageError, match="need a ListStorage"):
        ReplayBuffer(2).add("a")


def test_a_lazy_stack_holds_ragged_rows():
    buffer = ReplayBuffer(4, storage=LazyStackStorage(stack_dim=1))
    buffer.extend([{"ragged": np.ones(size), "even": np.full(3, size)} for size in (1, 2)])
    rows = buffer[[0, 1]]
    assert ([len(row["ragged"]) for row in rows], rows.even.tolist()) == ([1, 2], [[1, 2]] * 3)
    assert rows[0]["ragged"] is buffer[0]["ragged"]
    with pytest.raises(UsageError, match="can't be stacked"):
        rows.dense()


def test_existing_tensors_are_full_shared_and_indexed():
    data = episodes(2, 3)
    buffer = ReplayBuffer(storage=TensorStorage(data), sampler=SliceSampler(3))
    assert (len(buffer), set(slices_in(buffer.sample(30)))) == (5, {(2, 3, 4)})
    buffer.extend(episodes(1, start=77))
    assert data.number.tolist() == [77, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "dtypes", [["f8", "?"], ["f4", "i8", "?", "?", "?"], ["17f4", "17f4", "6f4", "f4", "?", "?", "i8"], ["u1"]]
)
def test_memory_stays_within_a_tenth_of_the_raw_columns(dtypes):
    rows = {str(index): np.zeros(1, dtype) for index, dtype in enumerate(dtypes)}
    tracemalloc.start()
    buffer = ReplayBuffer(1_000_000)
    buffer.extend(rows)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 <= used / (1_000_000 * sum(column.nbytes for column in rows.values())) <= 1.1


@pytest.mark.parametrize("storage", [ArrayStorage, DeviceStorage, ListStorage])
def test_a_buffer_that_cannot_fit_is_refused_at_the_first_write(storage):
    buffer = ReplayBuffer(10**7, storage=storage)
    with pytest.raises(UsageError, match=r"need 4,000\.0 GB.*replay\.storage=memmap"):
        buffer.extend({"wide": np.zeros((1, 100_000), np.float32)})
    buffer.extend({"narrow": np.ones(1)})
    assert buffer.sample(1).narrow.item() == 1


@pytest.mark.parametrize(("new_frames", "size"), [(1, "7,0"), (3, "21,1")])
def test_the_size_of_images_is_estimated_from_the_first_row(new_frames, size):
    frames = np.random.default_rng(0).integers(0, 256, (1, 6, 84, 84), np.uint8)
    with pytest.raises(UsageError, match=f"need {size}"):
        ReplayBuffer(10**9).extend({"obs": frames[:, :3], "next_obs": frames[:, new_frames : new_frames + 3]})


def test_whole_numbers_that_do_not_fit_their_column_are_refused():
    buffer = ReplayBuffer(4)
    for value in (np.ones(1, np.int8), np.array([100])):
        buffer.extend({"small": value})
    with pytest.raises(UsageError, match="beyond its int8"):
        buffer.extend({"small": np.array([300])})


def test_a_mapped_buffer_may_be_larger_than_memory_but_not_than_the_disk(monkeypatch):
    row = {"wide": np.ones((1, 100_000), np.uint8)}
    with pytest.raises(UsageError, match="larger disk"):
        ReplayBuffer(10**10, storage=MemmapStorage("huge")).extend(row)
    assert available_memory() > 0
    monkeypatch.setattr("pipeline.replay.engine.arena.available_memory", lambda: 10**6)
    with pytest.raises(UsageError, match="do not fit in memory"):
        ReplayBuffer(100).extend(row)
    buffer = ReplayBuffer(100, storage=MemmapStorage())
    buffer.extend(row)
    assert buffer.sample(1).wide.all()


@pytest.mark.long
def test_stacked_frames_are_stored_once():
    env = SerialEnvManager([lambda: gym.wrappers.FrameStackObservation(Movie(), 4)] * 2)
    cfg = config("dqn", {"replay.size": 20_000, "policy.collect.n_sample": 100, "policy.nstep": 1})
    buffer = ReplayBuffer.from_config(cfg)
    run(StepCollector(cfg, None, env), data_pusher(cfg, buffer), steps=200)
    assert len(buffer) == 20_000
    assert buffer.nbytes < 200e6
    sample = buffer.sample(600)
    assert sample.obs.dtype == torch.uint8
    assert sample.truncated.any()
    for row in sample:
        episode, t = Movie.position(row.obs[-1].numpy())
        assert row.truncated == (t == 49)
        for stack, newest in ((row.obs, t), (row.next_obs, t + 1)):
            assert np.array_equal(stack, [Movie.frame(episode, max(0, newest - age)) for age in (3, 2, 1, 0)])


@given(
    capacity=st.integers(1, 6),
    shape=st.sampled_from([(2, 16, 16), (16, 17), (17, 17, 2), (17, 17, 3)]),
    writes=st.lists(st.integers(0, 8), min_size=1, max_size=12),
)
def test_pooled_frames_come_back_as_they_went_in_and_their_room_is_reused(capacity, shape, writes):
    buffer, rng, held = ReplayBuffer(capacity), np.random.default_rng(0), {}
    for count in writes:
        if count == 0:
            buffer.clear()
            held = {}
            continue
        # Few different values, so that frames repeat in every pattern.
        images = [rng.integers(0, 3, (count, *(size if size < 4 else 1 for size in shape))) for _ in range(2)]
        obs, next_obs = (np.broadcast_to(each, (count, *shape)).astype(np.uint8) for each in images)
        slots = buffer.extend(Batch({"obs": {"eye": obs}, "next_obs": {"eye": next_obs}}))
        held |= dict(zip(slots.tolist(), zip(obs, next_obs, strict=True), strict=True))
        for slot, (one, other) in held.items():
            assert np.array_equal(buffer[slot].obs.eye, one)
            assert np.array_equal(buffer[slot].next_obs.eye, other)


def test_overwritten_frames_are_freed():
    buffer, rng, sizes = ReplayBuffer(64), np.random.default_rng(0), []
    for _ in range(20):
        buffer.extend({"obs": rng.integers(0, 256, (40, 32, 32), np.uint8)})
        sizes.append(buffer.nbytes)
    assert sizes[-1] == sizes[1]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_unsigned_columns_on_a_device_wrap_around_and_keep_their_highest_bit(dtype):
    top, buffer = int(np.iinfo(dtype).max), ReplayBuffer(3, storage=DeviceStorage)
    for pair in ([top, top - 1], [top - 2, 1]):
        buffer.extend({"depth": np.array(pair, dtype)})
    stored = buffer[[0, 1, 2]].depth.numpy()
    assert (stored.dtype, stored.tolist()) == (dtype, [1, top - 1, top - 2])
