"""What config.json holds is the config, for a resume and for a new run."""

import json
import math
from pathlib import Path

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import ConfigError, evaluate, load_config
from pipeline.runs.json_files import as_read_back
from pipeline.training import resume_run, train
from tests.support.helpers import config, metrics

VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text("a.0", max_size=2), inner, max_size=3)
    ),
)


@given(VALUES)
def test_tuples_come_back_as_tuples_at_any_depth(value):
    assert as_read_back({"kwargs": value}) == {"kwargs": value}


class Picky(gym.Wrapper):
    def __init__(self, env, shape, by_name, level):
        super().__init__(env)
        assert (shape, by_name, math.isnan(level)) == ((2, [3, (4,)]), {"a.b": {}, "é": ()}, True)


def test_a_run_is_resumed_evaluated_and_repeated_with_the_values_that_it_was_given():
    kwargs = dict(shape=(2, [3, (4,)]), by_name={"a.b": {}, "é": ()}, level=math.nan)
    train(config("ppo", {"env.wrappers": [dict(name=Picky, kwargs=kwargs)], "run_dir": "run", "fused": False}))
    assert resume_run("run", ["max_env_step=640"])["env_step"] == 640
    assert evaluate("run", episodes=1).mean_return > 0
    assert load_config("run/config.json").env.wrappers[0].kwargs.shape == kwargs["shape"]


def test_a_runs_config_starts_a_new_run_like_it_and_leaves_the_old_one_alone():
    replay = {"replay.storage": dict(type="memmap", path="old/replay"), "replay.size": 500}
    decay = {"policy.learn.lr": dict(start=1e-3, end=0), "policy.eps": dict(start=1, end=0, steps=150)}
    train(config("dqn", replay | decay | {"run_dir": "old", "fused": False, "log.every": 50}))
    before = {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}
    train(cfg := load_config("old/config.json"))
    assert (metrics(cfg.run_dir), Path(cfg.replay.storage.path).parent) == (metrics("old"), Path(cfg.run_dir))
    assert before == {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}
    longer = load_config("old/config.json", ["max_env_step=900"])
    assert (longer.policy.learn.lr.steps, longer.policy.eps.steps) == (900, 150)
    with pytest.raises(ConfigError, match=r"is a run.*config\.json"):
        load_config("old")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["MINE.PY", "mine.json", "Mine.JSON"])
def test_a_config_is_known_by_its_suffix_in_any_case(name, encoding):
    text = json.dumps({"env": {"id": "CartPole-v1"}, "policy": {"type": "ppo"}, "run_dir": "été"}, ensure_ascii=False)
    Path(name).write_text("config = " * name.endswith("PY") + text, encoding=encoding)
    assert load_config(name).run_dir == "été"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"env":\n {"id": "A",}}', "not valid JSON.*line 2"),
        ("[1]", "holds no config"),
        ('{"seed": 1, "seed": 2}', "'seed' is given twice"),
    ],
)
def test_a_json_file_that_is_no_config_is_named(text, said):
    Path("mine.json").write_text(text)
    with pytest.raises(ConfigError, match=f"mine.json.*{said}"):
        load_config("mine.json")


def test_a_new_run_reads_the_dataset_of_a_moved_project_and_not_one_of_that_name_here(monkeypatch):
    for folder in ("project", "."):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "log.csv").write_text("obs,action,reward,done\n0.5,0,1,1\n1.5,1,1,1\n")
    with monkeypatch.context() as patch:
        patch.chdir("project")
        train(
            config("bc", {"env.id": None, "dataset": "log.csv", "run_dir": "runs/a", "max_env_step": 1, "fused": False})
        )
    Path("project").rename("moved")
    assert Path(load_config("moved/runs/a/config.json").dataset) == Path("moved/log.csv").resolve()
