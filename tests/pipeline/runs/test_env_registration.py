"""The env that was trained on is the one that is resumed and evaluated, wherever its config file has gone."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import pytest

from pipeline import ConfigError, UsageError, evaluate
from pipeline.training import resume_run, train

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

CONFIG = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Generous(CartPoleEnv):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, 100.0, *rest

gym.register({id!r}, {entry_point}, max_episode_steps=3)
config = dict(
    max_env_step=32, run_dir="runs/a", fused=False, env=dict(id={id!r}, num_envs=1), eval=dict(episodes=1),
    policy=dict(type="ppo", collect=dict(n_sample=32), learn=dict(epochs=1)), log=dict(progress=False),
)
"""
STOCK_CLASS = "'gymnasium.envs.classic_control.cartpole:CartPoleEnv'"


@contextmanager
def fresh_registry():
    """What the block registers is forgotten, as when a process ends."""
    before = dict(gym.registry)
    try:
        yield
    finally:
        gym.registry.clear()
        gym.registry.update(before)


def project(monkeypatch, env_id="CartPole-v1", entry_point="Generous"):
    Path("project/settings").mkdir(parents=True)
    Path("project/settings/mine.py").write_text(CONFIG.format(id=env_id, entry_point=entry_point))
    with monkeypatch.context() as patch, fresh_registry():
        patch.chdir("project")
        train("settings/mine.py")
    return Path("project/runs/a"), Path("project/settings/mine.py")


def score(run, overrides=(), **options):
    with fresh_registry():
        return evaluate(run, overrides, episodes=1, **options).mean_return


def resumed_score(run):
    with fresh_registry():
        return resume_run(run, ["max_env_step=64"])["eval_value"]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Generous-v0"])
def test_the_config_file_is_found_after_the_project_has_moved(env_id, monkeypatch):
    project(monkeypatch, env_id)
    assert score("project/runs/a") == 300
    shutil.move("project", "elsewhere")
    assert (score("elsewhere/runs/a"), resumed_score("elsewhere/runs/a")) == (300, 300)


def test_a_file_that_came_along_with_a_run_needs_trust_outside_the_current_directory(monkeypatch, tmp_path):
    project(monkeypatch)
    shutil.move("project", "downloaded")
    (tmp_path / "home").mkdir()
    monkeypatch.chdir("home")
    with pytest.raises(UsageError, match=r"downloaded.settings.mine\.py, which has come along .* --trust"):
        score("../downloaded/runs/a")
    assert score("../downloaded/runs/a", trust=True) == 300


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Generous-v0"])
@pytest.mark.parametrize(("harm", "said"), [("typo", r"mine\.py, line 15"), ("deleted", r"mine\.py.* is gone")])
def test_a_config_file_that_is_needed_and_fails_is_named(env_id, harm, said, monkeypatch):
    run, file = project(monkeypatch, env_id)
    file.unlink() if harm == "deleted" else file.write_text(file.read_text() + "oops(")
    for use in (score, resumed_score):
        with pytest.raises(ConfigError, match=said):
            use(run)


def test_an_id_that_now_stands_for_another_class_is_refused(monkeypatch):
    run, file = project(monkeypatch)
    file.write_text(
        file.read_text().replace("gym.register(", "dict(").replace("dict('CartPole-v1', Generous,", "dict(")
    )
    for use in (score, resumed_score):
        with pytest.raises(ConfigError, match=r"entry_point was the config file's Generous and is gymnasium\.envs"):
            use(run)
    assert 3 < score(run, ["env.id=CartPole-v1"]) <= 500


def test_an_env_of_an_importable_class_is_built_as_in_training_without_its_file(monkeypatch, caplog):
    run, file = project(monkeypatch, entry_point=STOCK_CLASS)
    file.unlink()
    assert (score(run), "max_episode_steps was 3 and is 500" in caplog.text) == (3, True)
    assert score(run, ["env.max_episode_steps=5"]) == 5


def test_a_changed_registration_is_refused_until_the_config_says_what_is_to_hold(monkeypatch, caplog):
    run, file = project(monkeypatch)
    file.write_text(file.read_text().replace("max_episode_steps=3", "max_episode_steps=2"))
    for use in (resumed_score, lambda run: train(run / "config.json")):
        with fresh_registry(), pytest.raises(ConfigError, match=r"was 3 and is 2.*env\.max_episode_steps="):
            use(run)
    with fresh_registry():
        assert resume_run(run, ["max_env_step=64", "env.max_episode_steps=3"])["eval_value"] == 300


def test_a_run_from_before_the_record_runs_a_config_file_that_registers(monkeypatch):
    run, _ = project(monkeypatch)
    origin = json.loads((run / "origin.json").read_text())
    newer = ("writer", "env_registration", "code", "script_started_in")
    (run / "origin.json").write_text(json.dumps({key: each for key, each in origin.items() if key not in newer}))
    assert (score(run), resumed_score(run)) == (300, 300)


def test_a_broken_config_file_that_the_env_does_not_need_costs_a_warning(caplog):
    Path("plain.py").write_text(CONFIG.format(id="CartPole-v1", entry_point="").replace("gym.register(", "# "))
    train("plain.py")
    Path("plain.py").write_text("oops(")
    assert (resumed_score("runs/a") > 3, "plain.py, line 1" in caplog.text) == (True, True)
