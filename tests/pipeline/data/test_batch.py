import copy
import pickle

import numpy as np
import pytest
import torch

from pipeline import Batch
from pipeline.data.batch import TreeValue, raw_column, to_arrays


def sample():
    return Batch({"obs": {"x": np.arange(6.0).reshape(3, 2), "keys": torch.arange(3)}, "reward": [1.0, 2.0, 3.0]})


def test_a_batch_is_indexed_by_row_and_by_column():
    batch = sample()
    assert isinstance(batch, TreeValue)
    assert (len(batch), len(batch.obs), len(batch[1:]), len(Batch({}))) == (3, 3, 2, 0)
    assert batch[1].obs.x.tolist() == [2, 3]
    assert batch["obs"]["keys"].tolist() == [0, 1, 2]
    assert batch[batch.reward > 1].reward.tolist() == [2, 3]
    assert batch[np.array([2, 0])].obs["keys"].tolist() == [2, 0]
    assert [row.reward.item() for row in batch] == [1, 2, 3]
    assert ("reward" in batch, "other" in batch, list(batch.keys())) == (True, False, ["obs", "reward"])
    assert repr(batch) == "Batch(obs.x: float64[3, 2], obs.keys: int64[3], reward: float32[3])"
    with pytest.raises(TypeError, match="single row"):
        len(Batch({"reward": torch.tensor(1.0)}))


def test_no_operation_calls_repr_on_a_leaf():
    class Unprintable(torch.Tensor):
        def __repr__(self):
            raise AssertionError("repr was called")

    leaf = torch.zeros(3).as_subclass(Unprintable)
    batch = Batch({"a": leaf, "tree": {"b": leaf}})
    batch.c = {"d": leaf}
    joined = Batch.cat([batch[1:], batch.clone().to("cpu"), Batch(batch)])
    assert type(joined.c.d) is Unprintable
    assert len(to_arrays(joined)["tree"]["b"]) == 8


@pytest.mark.parametrize("array", [np.zeros(3), np.zeros(6)[::2], np.zeros(3)[::-1], np.broadcast_to(0.0, 3)])
def test_an_edit_in_place_is_seen_as_tensor_and_as_array(array):
    batch = Batch({"reward": array})
    batch.reward.add_(1)
    assert batch.reward.tolist() == to_arrays(batch)["reward"].tolist() == [1, 1, 1]


def test_a_new_batch_of_a_batch_has_its_own_set_of_columns():
    batch = sample()
    other = Batch(batch)
    other.extra, other.obs.y = np.ones(3), np.ones(3)
    assert "extra" not in batch
    assert "y" not in batch.obs


@pytest.mark.parametrize("duplicate", [Batch.clone, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_copies_share_no_memory(duplicate):
    batch = sample()
    other = duplicate(batch)
    batch.obs.x.zero_()
    assert type(other) is Batch
    assert other.obs.x.sum() == 15


def test_cat_names_a_column_that_one_batch_lacks():
    with pytest.raises(ValueError, match="reward"):
        Batch.cat([sample(), Batch({"obs": sample().obs})])


def test_counting_rows_leaves_arrays_as_they_are():
    reward = np.zeros(3)
    batch = Batch({"reward": reward})
    assert len(batch) == 3
    assert raw_column(batch, "reward") is reward
    with pytest.raises(TypeError, match="single row"):
        len(Batch({"reward": np.zeros(())}))
