"""Saving, reopening, and use from several processes."""

import gzip
import json
import multiprocessing
import os
import pickle
import signal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import UsageError, replay
from pipeline.data.batch import to_arrays
from pipeline.replay import MemmapStorage, PrioritizedSampler, ReplayBuffer, SliceSampler
from tests.support.helpers import ROOT
from tests.support.replay_model import Model, episodes, numbered, slices_in

BUILDS = {
    "plain": {},
    "memmap": dict(storage=MemmapStorage(), unit=replay.NStep(3, 0.5)),
    "device": dict(storage=replay.DeviceStorage(), sampler=replay.SamplerWithoutReplacement()),
    "list": dict(storage=replay.ListStorage(), sampler=replay.ConsumingSampler(3)),
    "max value": dict(writer=replay.MaxValueWriter(), sampler=PrioritizedSampler()),
    "prioritized slices": dict(sampler=replay.PrioritizedSliceSampler(2)),
    "streaming": dict(sampler=replay.StreamingSliceSampler(2)),
    "epochs of slices": dict(sampler=replay.SliceSamplerWithoutReplacement(2)),
    "sequences": dict(sampler=PrioritizedSampler(), unit=replay.Sequence(3, boundary="include_reset")),
}


def work(model):
    """Some writes, samples and priority updates. Returns the samples."""
    samples = []
    for _ in range(3):
        model.write([["on", "on"], ["on", "terminated", "on"], ["on"]])
        samples.append(model.buffer.sample(4))
        model.buffer.update_priorities(samples[-1], samples[-1].number % 5)
    return [to_arrays(sample) for sample in samples]


@pytest.mark.parametrize("build", BUILDS)
def test_a_copy_goes_on_exactly_as_the_original(build):
    work(model := Model(ReplayBuffer(13, seed=4, **BUILDS[build])))
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_equal(work(twin), work(model))


@pytest.mark.parametrize("build", BUILDS)
def test_a_saved_buffer_samples_as_the_original(build):
    work(model := Model(ReplayBuffer(13, seed=4, **BUILDS[build])))
    used = Model(ReplayBuffer(13, **BUILDS[build]))
    for _ in range(2):
        work(used)
    used.buffer.save("saved")
    model.buffer.save("saved")
    used.buffer.load("saved")
    loaded = ReplayBuffer.from_saved("saved")
    for _ in range(5):
        expected = to_arrays(model.buffer.sample(4))
        np.testing.assert_equal([to_arrays(each.sample(4)) for each in (used.buffer, loaded)], [expected] * 2)
    assert {path.suffix for path in Path("saved").iterdir()} == {".json", ".safetensors"}
    assert os.listdir() == ["saved"]


def test_a_saved_buffer_loads_into_other_parts_with_its_episodes_and_priorities():
    work(model := Model(ReplayBuffer(13, sampler=PrioritizedSampler(), storage=replay.ListStorage())))
    model.buffer.save("saved")
    other = ReplayBuffer(40, sampler=replay.PrioritizedSliceSampler(2, alpha=0), writer=replay.ImmutableWriter())
    other.load("saved")
    assert set(slices_in(other.sample(999 * 2))) == {pair for run in model.runs() for pair in pairwise(run)}
    assert other.priorities(range(13)).tolist() == model.buffer.priorities(np.array(model.held) % 13).tolist()
    with pytest.raises(UsageError, match="13 rows, and 12 would lose some"):
        ReplayBuffer(12).load("saved")


@pytest.mark.parametrize("saved_with", [None, SliceSampler(3)])
def test_loading_into_other_parts_keeps_apart_the_episodes_of_different_runs(saved_with):
    buffer = ReplayBuffer(9, sampler=saved_with)
    for start in (0, 100):
        buffer.end_episodes()
        buffer.extend({"number": start + np.arange(2), "env_data_id": np.zeros(2, int)})
    buffer.save("saved")
    other = ReplayBuffer(20, sampler=SliceSampler(2))
    other.load("saved")
    assert set(slices_in(other.sample(99 * 2))) == {(0, 1), (100, 101)}


def test_trajectories_without_ids_survive_a_change_of_size():
    buffer = ReplayBuffer(9, sampler=SliceSampler(2), episodes=replay.Episodes(end_keys=[]))
    buffer.extend_grid({"number": np.array([[0, 1], [100, 101]])})
    buffer.save("saved")
    assert set(slices_in(ReplayBuffer.from_saved("saved", size=20).sample(99 * 2))) == {(0, 1), (100, 101)}


def test_a_load_that_is_refused_late_leaves_the_buffer_whole():
    source, target = ReplayBuffer(2000), ReplayBuffer(2000, sampler=PrioritizedSampler())
    source.extend({"td_error": np.append(np.ones(1999), np.nan)})
    source.save("saved")
    target.extend({"td_error": np.full(3, 7.0)})
    with pytest.raises(ValueError, match="NaN"):
        target.load("saved")
    assert (len(target), target.sample(1).td_error.item()) == (3, 7)


def test_ragged_rows_keep_their_dtypes():
    buffer = ReplayBuffer(2, storage=replay.LazyStackStorage())
    buffer.extend([{"x": np.array([2**60 + 1])}, {"x": np.ones(1, np.float32)}])
    buffer.save("saved")
    one, other = ReplayBuffer.from_saved("saved")[[0, 1]]
    assert (one["x"].item(), other["x"].dtype) == (2**60 + 1, np.float32)


def test_large_arrays_and_images_are_saved():
    buffer, rng = ReplayBuffer(3000), np.random.default_rng(0)
    rows = {"obs": rng.integers(0, 256, (2500, 2, 30, 30), np.uint8), "wide": rng.random((2500, 1000))}
    buffer.extend(rows)
    buffer.save("saved")
    np.testing.assert_equal(to_arrays(ReplayBuffer.from_saved("saved")[range(2500)]), rows)


def test_what_cannot_be_saved_or_loaded_is_named_and_nothing_is_lost():
    buffer = ReplayBuffer(4)
    buffer.extend(numbered(0, 2))
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    for call, message in ((buffer.save, "exists and is not a saved"), (buffer.load, "not a saved replay buffer")):
        with pytest.raises(UsageError, match=message):
            call("mine")
    buffer.save("saved")
    Path("saved/replay.safetensors").write_bytes(b"torn")
    with pytest.raises(UsageError, match="damaged"):
        buffer.load("saved")
    Path("saved/manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="Upgrade rlpipe"):
        buffer.load("saved")
    assert (len(buffer), os.listdir("mine")) == (2, ["notes.txt"])
    objects = ReplayBuffer(storage=replay.ListStorage())
    objects.add({1})
    with pytest.raises(UsageError, match="which is a set"):
        objects.save("objects")


def test_reopening_a_mapped_buffer_resumes():
    def opened(size=5):
        return ReplayBuffer(size, storage=MemmapStorage("disk"), sampler=PrioritizedSampler())

    buffer = opened()
    buffer.update_priorities(buffer.extend(numbered(0, 7))[2:], [2, 3, 4, 5, 6])
    with pytest.raises(UsageError, match="another buffer has disk open"):
        opened()
    buffer.close()
    with pytest.raises(UsageError, match=r"replay\.size is 6, but was 5"):
        opened(6)
    buffer = opened()
    assert buffer.extend(numbered(7, 8)).tolist() == [2]
    assert (buffer[range(5)].number.tolist(), buffer.priorities(range(5)).tolist()) == (
        [5, 6, 7, 3, 4],
        [5, 6, 6, 3, 4],
    )


def frames(numbers):
    return np.broadcast_to(numbers[:, None, None] % 256, (len(numbers), 16, 16)).astype(np.uint8)


def write_episodes(buffer, writer, count, samples):
    for number in range(writer * 10_000, writer * 10_000 + count):  # Every writer uses the same episode ids.
        numbers = np.array([number])
        buffer.extend({"number": numbers, "obs": frames(numbers), "env_data_id": numbers % 10_000 // 5})
    samples.put(buffer.sample(40).number.tolist())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("method", "storage"),
    [pytest.param("spawn", None, marks=pytest.mark.long), ("fork", None), ("fork", MemmapStorage("disk"))],
)
def test_several_processes_write_to_one_buffer(method, storage):
    buffer = ReplayBuffer(2000, storage=storage, sampler=replay.PrioritizedSliceSampler(5), shared=True)
    context = multiprocessing.get_context(method)
    samples = context.SimpleQueue()
    writers = [context.Process(target=write_episodes, args=(buffer, each, 500, samples)) for each in range(2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(120)
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert samples.get() != samples.get()
    sample = buffer.sample(5 * 4000)
    assert set(slices_in(sample)) == {tuple(range(at + t, at + t + 5)) for at in (0, 10_000) for t in range(0, 500, 5)}
    assert np.array_equal(sample.obs, frames(sample.number.numpy()))


def test_a_pickled_shared_buffer_is_a_handle_on_the_same_rows():
    buffer = ReplayBuffer(4, shared=True)
    pickle.loads(pickle.dumps(buffer)).extend(numbered(0, 3))
    assert buffer[range(3)].number.tolist() == [0, 1, 2]


def die_in_a_write(buffer, part, method):
    def half_done(*arguments):
        original(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    original = getattr(getattr(buffer, part), method)
    setattr(getattr(buffer, part), method, half_done)
    buffer.extend(with_images(episodes(3, start=100)))


def with_images(batch):
    batch.obs = frames(batch.number.numpy())
    return batch


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("part", "method", "survivors"),
    [("writer", "reserve", []), ("storage", "write", []), ("writer", "commit", [(100, 101), (101, 102)])],
)
def test_a_kill_in_a_write_leaves_whole_rows_only(part, method, survivors):
    buffer = ReplayBuffer(6, storage=MemmapStorage("disk"), sampler=SliceSampler(2))
    buffer.extend(with_images(episodes(6)))
    child = multiprocessing.get_context("fork").Process(target=die_in_a_write, args=(buffer, part, method))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert set(slices_in(buffer.sample(200))) == {(3, 4), (4, 5), *survivors}
    buffer.extend(with_images(episodes(2, start=200)))
    sample = buffer.sample(200)
    assert (200, 201) in slices_in(sample)
    assert torch.equal(sample.obs[:, 0, 0].long(), sample.number)


@pytest.mark.parametrize("name", ["saved", "mapped"])
def test_buffers_stored_in_format_1_still_open(name):
    folder = ROOT / "tests" / "stored" / "replay_format_1"
    if name == "saved":
        buffer = ReplayBuffer.from_saved(folder / "saved")
    else:
        Path("disk").mkdir()
        Path("disk/replay.bin").write_bytes(gzip.decompress((folder / "replay.bin.gz").read_bytes()))
        buffer = ReplayBuffer(10, storage=MemmapStorage("disk"), sampler=replay.PrioritizedSliceSampler(4))
    sample = buffer.sample(400)
    assert sorted(set(slices_in(sample))) == [tuple(each) for each in json.loads((folder / "windows.json").read_text())]
    assert np.array_equal(sample.obs, frames(sample.number.numpy()))
    assert buffer.priorities(sample.index).tolist() == sample.number.tolist()
