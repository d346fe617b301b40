"""The formats of datasets, and how faulty ones are refused."""

import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from pipeline import ConfigError
from pipeline.datasets import load_dataset
from tests.support.datasets import d4rl
from tests.support.helpers import ROOT, trained


def test_without_next_observations_no_row_leads_into_another_episode():
    rows = load_dataset(d4rl())
    assert rows.obs[:, 0].tolist() == [0, 1, 10, 11, 20]
    assert rows.next_obs[~rows.terminated, 0].tolist() == [1, 2, 11, 21]
    assert (rows.truncated.tolist(), rows.terminated.tolist()) == ([0, 1, 0, 0, 1], [0, 0, 0, 1, 0])
    assert (rows.reward.tolist(), rows.env_data_id.tolist()) == ([0, 1, 3, 4, 5], [0, 0, 1, 1, 2])


def test_a_jump_in_the_observations_ends_an_episode_that_no_flag_does():
    rows = load_dataset(d4rl(timeouts=None, next_observations=np.array([1.0, 2, 3, 11, 12, 21, 22])[:, None]))
    assert rows.truncated.tolist() == [0, 0, 1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(rewards=None), "'rewards' is missing"),
        (dict(actions=np.zeros((6, 1))), "'actions' has 6 rows, and the others have 7"),
        (dict(observations=np.array([[0]] * 6 + [[0, 0]], object)), "'observations' is ragged"),
        (dict(rewards=np.array([0, 0, np.nan, 0, 0, 0, 0])), "'rewards' is not finite in row 2"),
        (dict(terminals=np.zeros((7, 2))), "'terminals' must have one number for each row"),
        (dict(next_observations=np.zeros((7, 2))), "'next_observations' differs"),
        (dict(rlpipe_format=np.array(2)), "format version 2"),
        ({}, r"'observations' has rows of shape \(1,\), but the env's space is Box"),
    ],
)
def test_a_faulty_column_is_named(changes, message):
    with pytest.raises(ConfigError, match=f"The dataset data.npz can't be used: .*{message}"):
        trained("iql", {"dataset": d4rl(**changes)})


@pytest.mark.parametrize(
    ("dataset", "message"), [(None, "iql learns offline"), ("no.npz", "can't be read"), ("no/such-v0", "minari list")]
)
def test_a_dataset_that_is_not_there_is_refused(dataset, message, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=message):
        trained("iql", {"dataset": dataset})


def test_a_minari_dataset_loads_by_id_by_folder_and_as_an_object(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = gym.spaces.Dict(t=gym.spaces.Box(0, 9, (1,)), rest=gym.spaces.Tuple([gym.spaces.Discrete(2)]))
    episodes = [
        EpisodeBuffer(
            observations={"t": np.arange(steps + 1, dtype=np.float32)[:, None], "rest": (np.ones(steps + 1, int),)},
            actions=np.arange(steps),
            rewards=[1.0] * steps,
            terminations=[False] * (steps - 1) + [steps == 2],
            truncations=[False] * (steps - 1) + [steps == 3],
        )
        for steps in (3, 2)
    ]
    with warnings.catch_warnings(action="ignore"):  # About the author and such.
        made = minari.create_dataset_from_buffers(
            "toy/count-v0", episodes, observation_space=space, action_space=gym.spaces.Discrete(3)
        )
    for source in ("toy/count-v0", "minari:toy/count-v0", tmp_path / "toy/count-v0", made):
        rows = load_dataset(source, space, gym.spaces.Discrete(3))
        assert (rows.obs.t[:, 0].tolist(), rows.next_obs.t[:, 0].tolist()) == ([0, 1, 2, 0, 1], [1, 2, 3, 1, 2])
        assert (rows.truncated.tolist(), rows.terminated.tolist()) == ([0, 0, 1, 0, 0], [0, 0, 0, 0, 1])
        assert (rows.action.tolist(), rows.obs.rest["0"].tolist()) == ([0, 1, 2, 0, 1], [1] * 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(observations=np.full((7, 1), 0.5)), "row 0 of the column 'observations' does not fit uint8"),
        (dict(actions=np.arange(7)), "row 2 of the column 'actions' is not in Discrete"),
        (dict(action_masks=np.ones((7, 3))), "action_masks' must have 2 flags a row"),
        (dict(action_masks=np.tile([0, 1], (7, 1))), "row 0 of 'actions' is one that 'action_masks' rules out"),
    ],
)
def test_values_that_the_env_could_not_have_given_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(d4rl(**changes), gym.spaces.Box(0, 255, (1,), np.uint8), gym.spaces.Discrete(2))


def test_actions_beyond_their_bounds_are_clipped_with_a_warning(caplog):
    rows = load_dataset(d4rl(actions=np.full((7, 1), 5.0)), None, gym.spaces.Box(-2, 2, (1,)))
    assert (rows.action.unique().tolist(), "up to 3 outside" in caplog.text) == ([2], True)


def test_a_stored_dataset_of_format_1_opens_whole():
    rows = load_dataset(ROOT / "tests/stored/dataset_format_1/steps.npz")
    assert (rows.obs.t[:, 0].tolist(), rows.next_obs.deep.bit.tolist()) == ([0, 1, 2, 3], [1, 0, 1, 0])
    assert (rows.action.tolist(), rows.reward.tolist()) == ([0, 1, 1, 0], [0, 1, 2, 3])
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert rows.action_mask.tolist() == [[1, 0], [0, 1], [1, 1], [1, 0]]
