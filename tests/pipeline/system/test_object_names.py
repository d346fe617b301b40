"""A config takes a class or a function wherever it takes a "module:name"."""

from functools import partial
from pathlib import Path

import pytest
from gymnasium.wrappers import RecordEpisodeStatistics

from pipeline import ConfigError, load_config
from pipeline.config.loading import run_for_its_effects
from pipeline.system.imports import import_object
from pipeline.training import resume_run
from tests.support.helpers import config, python, rlpipe_process


def recipe_of(cfg):
    return import_object(cfg.recipe, "recipe")


def test_what_a_module_defines_gets_the_name_that_any_process_can_import():
    cfg = config("ppo", {"env.wrappers": [RecordEpisodeStatistics]})
    assert cfg.env.wrappers[0].name == "gymnasium.wrappers.common:RecordEpisodeStatistics"


def test_lambdas_closures_and_partials_stay_apart():
    recipes = [*(lambda cfg, number=number: number for number in range(2)), partial(max, 1), partial(max, 2)]
    configs = [config("ppo", {"recipe": each}) for each in recipes]
    assert [recipe_of(cfg) for cfg in configs] == recipes


def test_a_config_files_own_objects_keep_their_names_when_it_runs_again(tmp_path):
    source = "config = dict(env=dict(id='any'), policy=dict(type='ppo'), recipe=lambda cfg: {})"
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my-config.py").write_text(source.format(repr(folder)))
    first, second = (load_config(tmp_path / folder / "my-config.py") for folder in "ab")
    run_for_its_effects(tmp_path / "a" / "my-config.py")
    assert [recipe_of(first)(None), recipe_of(second)(None)] == ["a", "b"]


def test_another_process_says_where_a_name_was_defined():
    name = config("ppo", {"recipe": lambda cfg: None}).recipe
    result = python("-c", f"from pipeline.system.imports import import_object; import_object({name!r}, 'recipe')")
    assert "<lambda> was defined in a script or notebook that this process has not run" in result.stderr


def test_free_form_values_still_refuse_objects():
    with pytest.raises(ConfigError, match=r"env\.kwargs.*config\.json is complete"):
        config("ppo", {"env.kwargs.wrapper": RecordEpisodeStatistics})


@pytest.mark.long
def test_a_run_keeps_its_own_class_among_config_files_of_one_name():
    source = """
from gymnasium.envs.classic_control import CartPoleEnv
class Paying(CartPoleEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, {}, *rest
config = dict(env=dict(id=Paying, max_episode_steps=1), policy=dict(type="ppo", collect=dict(n_sample=16)), fused=False)
"""
    for folder, reward in ("a", 1.0), ("b", 2.0):
        Path(folder).mkdir()
        Path(folder, "twin.py").write_text(source.format(reward))
    assert rlpipe_process("train", "b/twin.py", "run_dir=outside", "max_env_step=16").returncode == 0
    load_config("a/twin.py")
    assert resume_run("outside", ["max_env_step=32"])["eval_value"] == 2
    assert "Evaluation return: 2.0" in rlpipe_process("resume", "outside", "max_env_step=48").stdout
