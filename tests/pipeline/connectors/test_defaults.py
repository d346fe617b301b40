import numpy as np
from gymnasium import spaces

from pipeline import Batch
from pipeline.connectors import Connectors
from pipeline.data.spaces import allocate, write_row
from tests.support.toy_envs import NESTED

FLAT = spaces.Box(0, 1, (2,), np.float32)


def test_the_common_spaces_need_no_stage():
    connectors = Connectors().bind(FLAT, spaces.Discrete(2), flatten=True)
    assert (
        connectors.env_to_model.active_stages
        == connectors.model_to_env.active_stages
        == connectors.learner.active_stages
        == []
    )


def test_flattening_agrees_with_gymnasium_and_leaves_the_batch_alone():
    NESTED.seed(0)
    member, tree = NESTED.sample(), allocate(NESTED, 1)
    write_row(NESTED, tree, 0, member)
    batch = Batch({"obs": tree, "next_obs": tree})
    learned = Connectors().bind(NESTED, spaces.Discrete(2), flatten=True).learner(batch)
    np.testing.assert_allclose(learned.next_obs[0], spaces.flatten(NESTED, member), rtol=1e-6)
    assert isinstance(batch.obs, Batch)


def test_a_users_network_keeps_the_tree_and_its_integers():
    obs = Connectors().bind(NESTED, spaces.Discrete(2), flatten=False).env_to_model.array("obs", allocate(NESTED, 1))
    assert (obs["image"].dtype, obs["parts"]["0"].dtype, obs["scalar"].dtype) == (np.uint8, np.int64, np.float32)


def test_actions_are_scaled_and_clipped_and_unbounded_ones_are_not():
    space = spaces.Box(np.array([2, -np.inf, 3]), np.array([4, np.inf, 3]), dtype=np.float64)
    connectors = Connectors().bind(FLAT, space, flatten=True)
    sent = connectors.model_to_env.array("action", np.array([[0.5, 7, 1], [-3, -7, 0]], np.float32))
    assert sent.tolist() == [[3.5, 7, 3], [2, -7, 3]]
    assert connectors.learner.array("action", sent).tolist() == [[0.5, 7, 0], [-1, -7, 0]]
