"""Ids that are registered only by an import or a call."""

import importlib.util
import re
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest

from pipeline import ConfigError
from pipeline.envs import make_env_manager
from tests.support.helpers import config

REGISTER = "import gymnasium\n{}gymnasium.register({!r}, 'tests.support.toy_envs:Counter', kwargs=dict(env_id=7))"


@pytest.fixture(autouse=True)
def _forgetting_new_ids():
    before = set(gym.registry)
    yield
    for name in gym.registry.keys() - before:
        del gym.registry[name]


def first_obs(env_id):
    with closing(make_env_manager(config("ppo", {"env.id": env_id, "env.num_envs": 1}))) as env:
        return env.ready_obs.tolist()


def refusal(env_id):
    with pytest.raises(ConfigError) as raised:
        first_obs(env_id)
    return str(raised.value)


def test_a_module_that_registers_only_when_asked_is_asked_once():
    Path("arcade.py").write_text(REGISTER.format("def register_envs(): ", "Arcade/Pong-v1"))
    assert first_obs("arcade:Arcade/Pong-v1") == [[7, 0, 0]]
    assert "Did you mean 'arcade:Arcade/Pong-v1'?" in refusal("arcade:Arcade/Pnog-v1")


@pytest.mark.skipif(importlib.util.find_spec("minatar") is not None, reason="the real one is installed")
def test_a_well_known_suite_is_named_and_once_installed_needs_no_module_in_the_id(monkeypatch):
    assert refusal("MinAtar/Breakout-v1").endswith("pip install minatar")
    Path("site/minatar").mkdir(parents=True)
    Path("site/minatar/__init__.py").touch()
    Path("site/minatar/gym.py").write_text(REGISTER.format("def register_envs(): ", "MinAtar/Breakout-v1"))
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert first_obs("MinAtar/Breakout-v1") == first_obs("minatar:MinAtar/Breakout-v1") == [[7, 0, 0]]


def test_the_advice_for_a_package_that_was_not_imported_works(monkeypatch):
    Path("gym_push.py").write_text(REGISTER.format("", "gym_push/Block-v0"))
    monkeypatch.syspath_prepend(Path.cwd())
    said = refusal("gym_push/Block-v0")
    assert "Did you mean" not in said
    assert first_obs(re.search(r'imported: "(.*?)"', said)[1]) == [[7, 0, 0]]


def test_a_module_that_does_not_register_the_id_is_named():
    Path("idle.py").touch()
    assert "Importing idle does not register it" in refusal("idle:Maze-v0")
    assert "Did you mean 'CartPole-v1'?" in refusal("cartpole-v1")


def test_a_pettingzoo_env_whose_version_or_dependency_is_missing_is_named():
    Path("games").mkdir()
    Path("games/__init__.py").write_text("def __getattr__(name):\n    if name == 'ball_v1':\n        import pymonk\n")
    Path("games/spread_v4.py").touch()
    for name, said in [
        ("spread_v3", "Did you mean 'games:spread_v4'"),
        ("ball_v1", "missing: No module named 'pymonk'"),
    ]:
        with pytest.raises(ConfigError, match=said):
            make_env_manager(config("ippo", {"env.id": f"games:{name}"}))
