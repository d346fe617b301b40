"""The examples of a release, and the snippets in its docs, still run as they were written."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import load_config, load_policy
from pipeline.training import train
from tests.release.record import RELEASES

SHORT = "max_env_step=128 eval.episodes=1 env.max_episode_steps=20 policy.learn.batch_size=32"
ON_POLICY = f"{SHORT} policy.collect.n_sample=64 policy.learn.epochs=1"
OFF_POLICY = f"{SHORT} policy.collect.n_sample=32 policy.random_collect_size=64 policy.learn.update_per_collect=2"
# By example: brief overrides, and the metrics that its own middleware log.
BRIEF = {
    "cartpole_dqn": (OFF_POLICY, []),
    "cartpole_impala": (ON_POLICY, []),
    "cartpole_ppo": (ON_POLICY, []),
    "custom_middleware": (ON_POLICY, ["learn_seconds"]),
    "hindsight": (f"{OFF_POLICY} env.kwargs.bits=3", []),
    "pendulum_sac": (f"{OFF_POLICY} policy.model.hidden_sizes=[8]", []),
    "rnd": (ON_POLICY, ["novelty"]),
}
LONG_PAGES = {"README", "envs", "export", "policies"}


def each_file(pattern, *, but=(), long=()):
    return [
        pytest.param(file, id=f"{release.name}-{name}", marks=[pytest.mark.long] * (name in long))
        for release in RELEASES
        for file in sorted(release.glob(pattern))
        if (name := file.name.partition(".")[0]) not in but
    ]


def run_example(file, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [file.name, *arguments.split(), "run_dir=run"])
    runpy.run_path(str(file), run_name="__main__")


@pytest.mark.parametrize("file", each_file("examples/*.py", but=["tune"], long=["rnd"]))
def test_a_released_example_trains(file, monkeypatch):
    overrides, metrics = BRIEF[file.stem]
    run_example(file, overrides, monkeypatch)
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["env_step"] >= 128
    assert last["train_iter"] > 0
    assert {"eval_value", *metrics} <= last.keys()
    assert load_policy("run").state_dict()


@pytest.mark.parametrize("file", each_file("examples/tune.py"))
def test_the_released_tuning_example_names_its_best_trial(file, monkeypatch, capsys):
    run_example(file, f"cartpole_ppo --trials 2 {ON_POLICY}", monkeypatch)
    assert capsys.readouterr().out.startswith("Best evaluation: ")
    assert Path("run/trial_1/summary.json").is_file()


@pytest.mark.parametrize("first", each_file("snippets/*.1.txt", but=["quick-start"], long=LONG_PAGES))
def test_the_snippets_of_a_released_page_run_in_order(first):
    snippets = sorted(first.parent.glob(first.name.replace(".1.", ".*.")))
    Path("snippets.py").write_text("\n".join(each.read_text() for each in snippets))
    runpy.run_path("snippets.py", run_name="__main__")


@pytest.mark.long
@pytest.mark.parametrize("first", each_file("snippets/quick-start.1.txt"))
def test_the_released_quick_start_trains_its_own_env_and_network(first):
    shutil.copy(first, "reach.py")
    shutil.copy(first.with_name("quick-start.2.txt"), "reach_ppo.py")
    # In a process of its own, because it registers an env and leaves a module behind.
    brief = ["max_env_step=512", "eval.episodes=1", "run_dir=run"]
    subprocess.run([sys.executable, "-m", "pipeline", "train", "reach_ppo.py", *brief], check=True)
    assert json.loads(Path("run/summary.json").read_text())["train_iter"] > 0


def test_train_returns_the_summary():
    summary = train(load_config("cartpole_ppo", [*ON_POLICY.split(), "run_dir=run"]))
    stored = json.loads(Path("run/summary.json").read_text())
    for key in ("env_step", "env_episode", "train_iter", "eval_value", "train_seconds"):
        assert summary[key] == stored[key]
