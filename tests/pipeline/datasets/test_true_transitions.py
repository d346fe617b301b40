"""Each loaded row is a step that happened. Data that could be read in two ways is named."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import ConfigError, load_config
from pipeline.datasets import load_dataset
from pipeline.kernel.invocation import invoked

PATH = np.arange(5.0)[:, None] * [1, 10]


def table(obs, **columns):
    zeros = np.zeros(len(obs), int)
    return dict(obs=np.array(obs, float), action=zeros, reward=zeros + 1, is_terminal=zeros) | columns


def steps(source):
    rows = load_dataset(source)
    return list(zip(rows.obs.tolist(), rows.next_obs.tolist(), strict=True))


def csv(text):
    Path("log.csv").write_text(text)
    return "log.csv"


@pytest.mark.parametrize("names", [("obs1", "obs2"), ("obs0", "obs1")])
def test_two_numbered_arrays_are_an_observation_and_the_next_only_if_one_follows_the_other(names):
    others = dict(acts=[0] * 4, rews=[1] * 4, done=[0, 0, 0, 1])
    rows = load_dataset(others | {names[0]: PATH[:-1], names[1]: PATH[1:]})
    assert (rows.obs.tolist(), rows.next_obs.tolist()) == (PATH[:-1].tolist(), PATH[1:].tolist())
    with pytest.raises(ConfigError, match=r"numbered columns .* hold arrays"):
        load_dataset(others | {names[0]: PATH[:-1], names[1]: -PATH[1:]})


@pytest.mark.parametrize("header", ["obs_x,obs_y,obs_y_next,obs_x_next", "obs_0,obs_1,obs_1_next,obs_0_next"])
def test_a_trailing_next_names_the_next_observation(header):
    assert steps(csv(f"{header},action,reward,done\n1,2,4,3,0,1,1")) == [([1, 2], [3, 4])]


@pytest.mark.parametrize(
    "marks",
    [
        dict(episode=[0, 0, 1, 1, 0, 0]),
        dict(episode=[0, 0, 1, 1, 0, 0], env=[3] * 6),
        dict(is_last=[0, 1] * 3),
        dict(is_first=[1, 0] * 3),
        dict(t=[0, 1] * 3),
    ],
)
def test_no_step_leads_from_one_episode_into_another(marks):
    assert steps(table([1, 2, 10, 11, 50, 51], **marks)) == [(1, 2), (10, 11), (50, 51)]


def test_a_column_env_parts_interleaved_envs():
    assert steps(table([1, 7, 2, 8], env=[0, 1, 0, 1])) == [(1, 2), (7, 8)]


@pytest.mark.parametrize("times", [("0", "5", "6"), ("9", "8", "7"), ("12:00", "12:01", "")])
def test_a_clock_ends_no_episode(times, caplog):
    lines = [f"{time},{number},0,1,0" for number, time in enumerate(times)]
    assert steps(csv("\n".join(["t,obs,action,reward,terminated", *lines]))) == [(0, 1), (1, 2)]
    assert "not used: 't'" in caplog.text


def test_the_final_observation_of_an_rlds_episode_is_no_step():
    source = table([1, 2, 3, 10, 11], reward=[1, 5, 0, 1, 0], is_last=[0, 0, 1, 0, 1], is_terminal=[0, 0, 1, 0, 0])
    rows = load_dataset(source)
    assert steps(source) == [(1, 2), (2, 3), (10, 11)]
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])
    assert load_dataset(source | dict(reward=[0, 0, 1, 0, 0])).reward.tolist() == [0, 0, 1, 0]


def test_rounded_next_observations_end_no_episode_and_shuffled_ones_are_named(caplog):
    obs = np.array([1, 2, 3, 7, 8]) / 7
    rows = load_dataset(table(obs, next_obs=(obs + 1 / 7).round(3)))
    assert (rows.truncated.tolist(), caplog.text) == ([0, 0, 1, 0, 1], "")
    assert load_dataset(table(obs[::-1], next_obs=obs[::-1] + 1 / 7)).truncated.all()
    assert "in 4 of 4 rows" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('obs,action,reward,done,note\n1,0,1,0,"a\n2,1,1,0,b\n3,1,1,0,"c\n4,1,1,1,d', "row 2 .* 'note' opens a quote"),
        ('obs,note,action,reward,done\n1,"a,0,1,0\n2,"b,1,1,0\n3,c,1,1,1', "row 2 .* 'note' opens a quote"),
        ("obs;action;reward;done\n(1,2);0;1,5;1", "may be a decimal mark or stand between numbers"),
        ("obs;action;reward;done\n[0,5 1,5];0;1;1", "may be a decimal mark or stand between numbers"),
    ],
)
def test_cells_that_can_be_read_in_two_ways_are_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(csv(text))


def test_a_note_may_have_several_lines_and_a_list_may_stand_beside_decimal_commas():
    rows = load_dataset(csv('obs;action;reward;done;note\n[0.5,1.5];0;1,5;1;"try 2;\nwent well"'))
    assert (rows.obs.tolist(), rows.reward.tolist()) == ([[0.5, 1.5]], [1.5])


def test_a_parquet_folder_is_read_if_the_order_of_its_rows_is_known():
    columns = pa.table(table([1, 2, 3, 10, 11], action=[0, 1, 0, 1, 0], episode=[0, 0, 0, 1, 1], t=[0, 1, 2, 0, 1]))
    pq.write_to_dataset(columns, "numbered.parquet", ["action"])
    pq.write_to_dataset(columns.drop(["t"]), "episodes.parquet", ["episode"])
    pq.write_to_dataset(columns.drop(["t"]), "mixed.parquet", ["action"])
    assert steps("numbered.parquet") == steps("episodes.parquet") == [(1, 2), (2, 3), (10, 11)]
    with pytest.raises(ConfigError, match="spread over 2 files, so their order is not known"):
        load_dataset("mixed.parquet")


def test_a_missing_file_that_lies_beside_the_config_is_pointed_out():
    Path("project").mkdir()
    Path("project/steps.npz").touch()
    Path("project/clone.py").write_text("config = dict(policy=dict(type='bc'), dataset='steps.npz')")
    with invoked(), pytest.raises(ConfigError, match=r"Did you mean .*project.steps.npz, beside the config file"):
        load_dataset(load_config("project/clone.py").dataset)
