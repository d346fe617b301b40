from collections import namedtuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Batch, TrainingError, UsageError
from pipeline.connectors import (
    ColumnsFromEpisodes,
    ConnectorPipeline,
    Connectors,
    NormalizeObservations,
    NormalizeRewards,
    NumpyToTensor,
    TimeAxis,
)
from pipeline.data.batch import to_arrays

VECTOR, CHOICE = spaces.Box(-np.inf, np.inf, (1,), np.float32), spaces.Discrete(2)


def episode(first, length, **more):
    obs, ends = np.arange(first, first + length, dtype=np.float32)[:, None], np.arange(length) == length - 1
    return Batch(
        dict(obs=obs, next_obs=obs + 1, action=np.ones(length, int), terminated=ends, truncated=ends & False, **more)
    )


def test_episodes_become_one_batch_for_learning_and_their_newest_observations_one_for_acting():
    connectors, episodes = Connectors().bind(VECTOR, CHOICE), [episode(0, 2), episode(10, 1, logit=np.ones(1))]
    batch = connectors.learner(episodes)
    assert (batch.obs.ravel().tolist(), batch.next_obs.ravel().tolist()) == ([0, 1, 10], [1, 2, 11])
    assert (batch.logit.tolist(), "logit" in episodes[0]) == ([0, 0, 1], False)
    assert to_arrays(connectors.env_to_model(episodes))["obs"].tolist() == [[2], [11]]
    connectors.learner.insert_before(ColumnsFromEpisodes, ColumnsFromEpisodes(["action"]))
    connectors.learner.remove(connectors.learner.stages[2])
    assert set(connectors.learner(episodes).keys()) == {"obs", "next_obs", "action"}
    with pytest.raises(UsageError, match="makes no batch of a list"):
        Connectors(defaults=False).learner(episodes)


def test_the_time_axis_cuts_pads_with_zeros_and_masks():
    connectors = Connectors([NormalizeObservations()]).bind(VECTOR, CHOICE)
    connectors.update(Batch({"obs": np.array([[-2], [0]], np.float32)}))
    connectors.learner.append(TimeAxis(max_seq_len=2))
    batch = connectors.learner([episode(0, 5), episode(7, 1)])
    assert batch.obs[..., 0].tolist() == [[1, 2], [3, 4], [5, 0], [8, 0]]
    assert (batch.seq_lens.tolist(), batch.loss_mask.tolist()) == ([2, 2, 1, 1], [[1, 1], [1, 1], [1, 0], [1, 0]])
    assert TimeAxis()(Batch.cat([episode(0, 3), episode(0, 1)])).action.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert TimeAxis()(Batch({"obs": np.ones((4, 3))})).obs.shape == (4, 1, 3)


def test_the_time_axis_keeps_unfinished_episodes_apart():
    connectors = Connectors().bind(VECTOR, CHOICE)
    connectors.learner.append(TimeAxis(4))
    batch = connectors.learner([Batch({"obs": np.ones((length, 1))}) for length in (3, 2)])
    assert (batch.seq_lens.tolist(), set(batch.keys())) == ([3, 2], {"obs", "seq_lens", "loss_mask"})


def test_infos_and_modules_pass_through_a_whole_pipeline():
    learner = Connectors(learner=[NumpyToTensor(modules=["left"])]).bind(spaces.Discrete(2), CHOICE).learner
    own = {"obs": np.array([1]), "infos": [{"lives": 3}], "note": None}
    for result in (learner(own), learner({"left": own})["left"]):
        assert (result["obs"].tolist(), result["infos"] is own["infos"], result["note"]) == ([[0, 1]], True, None)


def test_numpy_to_tensor_keeps_nesting_and_dtypes_and_copies_only_if_it_must():
    plain, frozen, words = np.arange(3.0), np.broadcast_to(np.uint8(1), 3), np.array(["a"])
    pair = namedtuple("pair", "left right")(plain[::-1], [frozen, None])
    infos = [{"raw": plain}]
    result = NumpyToTensor()({"obs": {"plain": plain, "infos": plain, "pair": pair}, "words": words, "infos": infos})
    assert (result["obs"]["plain"].dtype, result["obs"]["plain"].data_ptr()) == (torch.float64, plain.ctypes.data)
    assert result["obs"]["pair"].left.tolist() == [2, 1, 0]
    assert (result["obs"]["pair"].right[0].dtype, result["obs"]["pair"].right[1]) == (torch.uint8, None)
    assert (result["words"] is words, result["infos"] is infos, type(result["obs"]["infos"])) == (
        True,
        True,
        torch.Tensor,
    )


def test_numpy_to_tensor_takes_a_batch_for_each_module_and_moves_to_its_device():
    stage, own = NumpyToTensor("meta", modules=["left", "right"]), {"obs": np.ones(2), "infos": [np.ones(1)]}
    result = stage({"left": own, "right": Batch({"obs": np.ones(1)})})
    assert (result["left"]["obs"].is_meta, result["right"].obs.is_meta) == (True, True)
    assert result["left"]["infos"] is own["infos"]
    assert stage({"left": own, "obs": np.ones(1)})["left"]["infos"][0].is_meta  # Not every key is a module.
    assert not NumpyToTensor(pin_memory=True)(own)["obs"].is_pinned()


@pytest.mark.gpu
def test_numpy_to_tensor_copies_to_a_gpu_through_pinned_memory():
    moved = NumpyToTensor("cuda", pin_memory=True)({"obs": np.arange(3)})["obs"]
    assert (moved.is_cuda, moved.tolist()) == (True, [0, 1, 2])


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=5), min_size=1, max_size=5))
def test_running_moments_are_those_of_all_rows(updates):
    stage = NormalizeObservations()
    stage.adapt(spaces.Box(-np.inf, np.inf, (), np.float64), CHOICE)
    for rows in updates:
        stage.update(Batch({"obs": 1e6 + np.array(rows)}))
    everything = np.concatenate(updates)
    assert (stage.moments[""].mean - 1e6, stage.moments[""].variance) == pytest.approx(
        (everything.mean(), everything.var()), abs=1e-6
    )


def test_only_floats_are_normalised_alike_for_arrays_and_tensors():
    stage, image = NormalizeObservations(clip=3), np.full((2, 2, 2), 9, np.uint8)
    space, _ = stage.adapt(spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), vector=VECTOR), CHOICE)
    assert (space["image"].dtype, space["vector"]) == (np.uint8, spaces.Box(-3, 3, (1,)))
    stage.update(Batch({"obs": {"image": image, "vector": np.array([[8], [12]], np.float32)}}))
    with pytest.raises(TrainingError, match="not finite"):
        stage.update(Batch({"obs": {"image": image, "vector": np.array([[np.inf], [0]], np.float32)}}))
    obs = {"image": image, "vector": np.array([[11], [-99]], np.float32)}
    for given_as in (Batch({"obs": obs}), Batch({"obs": obs}).clone()):
        np.testing.assert_equal(to_arrays(stage(given_as).obs), {"image": image, "vector": [[0.5], [-3]]})
    with pytest.raises(UsageError, match="no floats"):
        stage.adapt(CHOICE, CHOICE)


def test_rewards_are_scaled_by_the_spread_of_the_discounted_return():
    def rows(rewards, ids, terminated):
        ends = np.array(terminated, bool)
        return Batch(
            dict(reward=np.array(rewards, "f4"), env_data_id=np.array(ids), terminated=ends, truncated=ends & False)
        )

    stage = NormalizeRewards(gamma=0.5)
    stage.update(rows([4, 4, 8], [0, 0, 1], [0, 0, 0]), [1, 2])
    # Env 0 goes on and ends; env 1's episode was dropped.
    stage.update(rows([4, 4, -8], [0, 2, 3], [1, 0, 0]), [1, 2])
    scale = 1 / np.std([4, 6, 8, 7, 4, -8])
    scaled = stage(Batch({"reward": np.ones(1), "adv": np.full(1, 2.0), "obs": np.ones(1)}))
    assert (scaled.reward.item(), scaled.adv.item(), scaled.obs.item()) == pytest.approx((scale, 2 * scale, 1))


def test_a_pipeline_is_a_stage_and_can_time_its_own():
    def doubled(batch):
        batch.obs *= 2

    pipeline, obs = ConnectorPipeline([doubled, ConnectorPipeline([doubled, NormalizeRewards()])]), np.ones(1)
    with pipeline.timed() as seconds:
        assert pipeline.array("obs", obs).tolist() == [4]
    assert (obs.tolist(), list(seconds), min(seconds.values()) > 0) == ([1], ["doubled", "NormalizeRewards"], True)
