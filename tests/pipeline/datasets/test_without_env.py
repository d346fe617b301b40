"""Offline learning needs no env, and a resume notices that the data has changed."""

import json
import warnings
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from pipeline import ConfigError, load_policy
from pipeline.datasets import load_dataset_with_spaces
from pipeline.trained.run_evaluation import score_run
from pipeline.training import resume_run
from tests.support.datasets import d4rl
from tests.support.helpers import as_file, config, rlpipe_process, trained
from tests.support.outputs import rlpipe

NO_ENV = {"env.id": None, "dataset": "data.npz", "max_env_step": 4, "fused": False}
CARTPOLE = dict(observations=np.arange(28.0).reshape(7, 4), actions=np.arange(7) % 2)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (dict(actions=np.array([0, 0, 3, 0, 0, 0, 0])), spaces.Discrete(4)),
        (dict(actions=np.zeros(7, int), action_masks=np.ones((7, 5))), spaces.Discrete(5)),
        (dict(actions=np.arange(7)[:, None] % 3 - 1), spaces.Discrete(3, start=-1)),
        (dict(actions=np.tile([2, 4], (7, 1))), spaces.MultiDiscrete([3, 5])),
        (dict(actions=np.arange(7.0) - 2), spaces.Box(-2, 4, (1,))),
        (dict(actions=np.arange(7.0)), spaces.Discrete(7)),
        (dict(actions=np.arange(7.0) / 2), spaces.Box(0, 3, (1,))),
    ],
)
def test_the_action_space_spans_the_data(changes, expected):
    _, observation_space, action_space = load_dataset_with_spaces(d4rl(**changes))
    assert (observation_space, action_space) == (spaces.Box(-np.inf, np.inf, (1,)), expected)


def test_minari_data_states_its_spaces_and_its_text_is_left_out(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = EpisodeBuffer(
        observations={"cell": np.arange(3), "mission": ["go"] * 3},
        infos={"cost": np.zeros(3)},
        **dict(actions=np.arange(2), rewards=[0.0, 1.0], terminations=[False, True], truncations=[False, False]),
    )
    space = spaces.Dict(cell=spaces.Discrete(9), mission=spaces.Text(5))
    with warnings.catch_warnings(action="ignore"):  # About the author and such.
        minari.create_dataset_from_buffers(
            "toy/go-v0", [episode], observation_space=space, action_space=spaces.Discrete(7)
        )
    _, *stated = load_dataset_with_spaces("toy/go-v0")
    assert stated == [spaces.Dict(cell=spaces.Discrete(9)), spaces.Discrete(7)]
    assert load_policy(trained("bc", NO_ENV | {"dataset": "toy/go-v0"})).act({"cell": 8}) in range(7)
    assert "left out: 'observations.mission'" in caplog.text
    assert "not used: 'infos/cost'" in caplog.text


def test_a_run_without_an_env_learns_resumes_and_loads(caplog):
    obs = np.random.default_rng(0).uniform(-1, 1, (64, 1))
    np.savez("data.npz", obs=obs, action=(obs[:, 0] > 0).astype(int), reward=np.zeros(64), terminated=np.ones(64))
    run_dir = trained("bc", NO_ENV | {"eval.every": 2, "policy.learn.lr": 0.03})
    assert "evaluation is off" in caplog.text
    assert resume_run(run_dir, ["max_env_step=60"])["env_step"] == 60
    assert [load_policy(run_dir).act(np.array([each], np.float32)) for each in (-0.8, 0.8)] == [0, 1]


@pytest.mark.long
def test_a_run_without_an_env_is_launched_exported_and_trained_as_a_set_of_seeds():
    d4rl(actions=np.arange(7.0))
    file = as_file(config("iql", NO_ENV))
    launched = rlpipe_process("launch", file, "--collectors", 0, "--learners", 2, "run_dir=run")
    assert launched.returncode == 0, launched.stderr
    assert (rlpipe("export", "run", "--onnx", "policy.onnx").exit_code, Path("policy.onnx").exists()) == (0, True)
    seeds = rlpipe_process("train", file, "--seeds", "1", "run_dir=set")
    assert seeds.returncode == 0, seeds.stderr
    assert json.loads(Path("set/seed_1/summary.json").read_text())["env_step"] == 4


def test_a_resume_refuses_a_file_that_has_changed_and_warns_of_another(caplog):
    d4rl()
    run_dir = trained("bc", NO_ENV)
    d4rl(note=np.zeros(3))
    assert resume_run(run_dir, ["max_env_step=5"])["env_step"] == 5
    d4rl(rewards=np.ones(7))
    with pytest.raises(ConfigError, match=r"dataset: data.npz has changed since the run read it, in 'rewards'\."):
        resume_run(run_dir, ["max_env_step=6"])
    Path("data.npz").rename("new.npz")
    assert resume_run(run_dir, ["max_env_step=6", "dataset=new.npz"])["env_step"] == 6
    assert "other data than it has learned from. They differ in 'rewards'." in caplog.text


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_resume_names_demonstrations_that_have_changed(is_saved, caplog):
    members = [{"load": d4rl(**CARTPOLE), "share": 0.05}]
    brief = {"max_env_step": 120, "fused": False, "checkpoint.replay": is_saved}
    run_dir = trained("dqn", brief | {"replay.members": members})
    d4rl(**CARTPOLE, rewards=np.ones(7))
    if is_saved:
        resume_run(run_dir, ["max_env_step=124"])
        assert "replay.members.0.load: the dataset has changed in 'rewards'" in caplog.text
    else:
        with pytest.raises(ConfigError, match=r"replay.members.0.load: data.npz has changed"):
            resume_run(run_dir, ["max_env_step=124"])


def test_a_run_without_an_env_plays_one_with_discrete_observations_and_more_actions():
    np.savez(
        "data.npz", obs=[0, 4, 8, 9, 13, 14], action=[1, 1, 2, 1, 2, 2], reward=[0] * 6, terminated=np.arange(6) == 5
    )
    run_dir = trained("bc", NO_ENV)
    lake = ["env.id=FrozenLake-v1", "env.kwargs.is_slippery=false", "env.max_episode_steps=3"]
    assert rlpipe("record", run_dir, "--episodes", 1, "-o", "played.npz", *lake).exit_code == 0
    played = dict(np.load("played.npz"))
    policy = load_policy(run_dir)
    assert played["actions"].tolist() == [policy.act(np.array([each], np.float32)) for each in played["observations"]]
    with pytest.raises(ConfigError, match=r"Train it with this env\.id"):
        score_run(run_dir, episodes=1, seed=0, overrides=["env.id=CartPole-v1"])
