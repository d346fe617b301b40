"""examples/redq.py, through every command, as a user would run them."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline import load_config, load_policy
from pipeline.runs.checkpoints.numbered import list_checkpoints
from pipeline.training import train
from tests.support.helpers import ROOT, metrics
from tests.support.launcher import InProcessLauncher, Launcher
from tests.support.processes import wait_until
from tests.support.resumable import outcome
from tests.support.toy_envs import Match

pytestmark = pytest.mark.long
SMALL = ["policy.model.critics=3", "policy.model.hidden_sizes=[32,32]", "policy.learn.batch_size=32", "eval.episodes=1"]
BRIEF = [*SMALL, "max_env_step=300", "policy.random_collect_size=100", "policy.learn.update_per_collect=2"]


@pytest.fixture(autouse=True)
def _in_a_project(monkeypatch, _in_a_scratch_folder):
    Path("project").mkdir()
    shutil.copy(ROOT / "examples/redq.py", "project")
    monkeypatch.setattr("sys.path", list(sys.path))
    yield
    sys.modules.pop("redq", None)


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_is_checked_overridden_killed_resumed_scored_and_exported():
    here, elsewhere = InProcessLauncher(), Launcher()
    assert "OffPolicyLearner" in succeeds(here.rlpipe("check", "project/redq.py"))
    assert "Did you mean policy.learn.subset" in here.rlpipe("check", "project/redq.py", "policy.learn.subste=1").stderr
    arguments = ["train", "project/redq.py", *BRIEF, "policy.learn.subset=1", "checkpoint.every=20", "log.every=50"]
    succeeds(here.rlpipe(*arguments, "run_dir=unbroken"))
    with subprocess.Popen(elsewhere.command(*arguments, "run_dir=run"), env=elsewhere.env) as process:
        assert wait_until(lambda: len(list_checkpoints(Path("run/checkpoints"))) > 1, 120)
        process.kill()
    assert (process.returncode, Path("run/summary.json").exists()) == (-signal.SIGKILL, False)
    succeeds(elsewhere.rlpipe("resume", "run"))
    assert outcome("run") == outcome("unbroken")
    assert load_policy("run").policy.settings.learn.subset == 1
    assert json.loads(succeeds(elsewhere.rlpipe("eval", "run", "--json", "--episodes=2")))["mean_return"] < 0
    assert "action: float32[batch, 1]" in succeeds(here.rlpipe("export", "run", "--onnx", "redq.onnx"))
    succeeds(here.rlpipe("play", "run", "--video", "redq.gif", "env.max_episode_steps=5"))


def test_each_of_its_seeds_is_scored():
    succeeds(InProcessLauncher().rlpipe("train", "project/redq.py", *BRIEF, "--seeds=0-1", "run_dir=seeds"))
    results = json.loads(Path("seeds/results.json").read_text())
    assert (len(set(results["scores"].values())), results["failed"]) == (2, {})


def test_it_is_launched_with_two_learners_and_resumed():
    launcher = InProcessLauncher()
    launcher("project/redq.py", "--learners=2", *BRIEF, "max_env_step=120", "run_dir=run", collectors=1)
    succeeds(launcher.rlpipe("resume", "run", "max_env_step=130"))
    assert (metrics("run")[-1]["env_step"], "actor_loss" in metrics("run")[-1]) == (130, True)


def test_it_finds_the_best_action_in_a_nested_space():
    env = {"env.id": "tests.support.toy_envs:Match-v0", "env.kwargs.continuous": True, "env.num_envs": 4}
    brief = [
        "max_env_step=1600",
        "policy.learn.lr=0.01",
        "policy.learn.update_per_collect=2",
        "policy.collect.n_sample=4",
    ]
    cfg = load_config(
        load_config("project/redq.py", [*SMALL, *brief, "eval.every=0", "policy.random_collect_size=100"]), env
    )
    train(cfg)
    actions = [load_policy(cfg.run_dir).act(Match.showing(bit)) for bit in (0, 1)]
    assert np.ravel(actions) == pytest.approx([2.5, 3.5], abs=0.15)
