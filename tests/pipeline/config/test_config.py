import json
from pathlib import Path

import pytest

from pipeline import ConfigError, load_config
from pipeline.config.loading import shipped_configs
from pipeline.config.validation import validate


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("policy.learn.lr=3e-4", 3e-4),
        ("max_env_step=1e6", 1_000_000),
        ("max_env_step=1_000_000", 1_000_000),
        ("policy.double=false", False),
        ("policy.model.dueling=True", True),
        ("policy.model.hidden_sizes=[64,32]", [64, 32]),
        ("policy.model.hidden_sizes=64, 32", [64, 32]),
        ("policy.learn.max_grad_norm=null", None),
        ("eval.stop_value=-150", -150.0),
        ("run_dir=1e3", "1e3"),
        ("env.id=my_module:My-v0", "my_module:My-v0"),
        ("env.kwargs.mode=very hard", "very hard"),
        ("env.kwargs.flags={a: true, 'b': [x, 1]}", {"a": True, "b": ["x", 1]}),
    ],
)
def test_overrides_take_what_people_type(override, expected):
    value = load_config("cartpole_dqn", [override])
    for name in override.partition("=")[0].split("."):
        value = value[name]
    assert value == expected
    assert isinstance(value, type(expected))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("policy.learn.learnig_rate=1", ["policy.learn.learnig_rate", "Did you mean policy.learn.lr?"]),
        ("replay.size=10", ["replay.size", "belongs to dqn, sac"]),
        ("policy.gamma=1.5", ["policy.gamma", "1.5", "nearest valid value is 1."]),
        ("gamma=0.9", ["Did you mean policy.gamma?"]),
        ("polcy.learn.epochs=3", ["polcy.learn.epochs", "Did you mean policy.learn.epochs?"]),
        ("policy.learn.lr.strat=1", ["Did you mean policy.learn.lr.start?"]),
        ("policy.type=pop", ["policy.type", "Did you mean 'ppo'?"]),
        ("env.type=serail", ["env.type", "Did you mean 'serial'?"]),
        ("max_env_step=1.5", ["max_env_step", "whole number"]),
        ("max_env_step=true", ["max_env_step", "expected a number"]),
        ("env.num_envs=0", ["env.num_envs", "nearest valid value is 1."]),
        ("policy.learn.lr=nan", ["policy.learn.lr", "finite"]),
        ("policy.gamma=nan", ["policy.gamma"]),
        ("policy.learn.lr=-1", ["policy.learn.lr", "greater than 0"]),
        ("policy.learn.lr.type=exp", ["policy.learn.lr", "above 0"]),
        ("policy.model.hidden_sizes=64", ["policy.model.hidden_sizes", "[64,64]"]),
        ("policy.learn=3", ["policy.learn", "policy.learn.epochs"]),
        ("policy.gamma.x=3", ["policy.gamma.x", "has no keys"]),
        ("recipe=my.recipe", ["recipe", '"my:recipe"']),
        ("device=gpu", ["device", "cuda"]),
        ("seed", ["dotted.key=value"]),
    ],
)
def test_a_bad_key_or_value_is_named_with_the_nearest_choice(override, words):
    with pytest.raises(ConfigError) as raised:
        load_config("cartpole_ppo", [override])
    for word in words:
        assert word in str(raised.value)


def test_only_the_env_and_the_algorithm_are_required():
    with pytest.raises(ConfigError, match=r"env\.id: required"):
        load_config({"policy": {"type": "ppo"}})
    with pytest.raises(ConfigError, match=r"policy\.type: required"):
        load_config({"env": {"id": "CartPole-v1"}})


def test_schedules_resolve_to_absolute_steps_of_the_overridden_budget():
    cfg = load_config("cartpole_dqn", ["max_env_step=1000", "policy.learn.lr={start: 0.1, steps: 7}"])
    assert cfg.policy.eps == dict(start=1.0, end=0.04, type="linear", steps=160)
    assert cfg.policy.learn.lr == dict(start=0.1, end=0.0, type="linear", steps=7)
    assert load_config(cfg, ["policy.eps.fraction=0.5"]).policy.eps.steps == 500


def test_only_a_signed_keys_schedule_may_be_negative_and_never_by_a_ratio():
    cfg = load_config("pendulum_sac", ["max_env_step=1000", "policy.learn.target_entropy={start: 1, end: -2}"])
    assert cfg.policy.learn.target_entropy == dict(start=1, end=-2, type="linear", steps=1000)
    with pytest.raises(ConfigError, match=r"target_entropy.*'exp' schedule needs start and end above 0"):
        load_config(cfg, ["policy.learn.target_entropy.type=exp"])
    with pytest.raises(ConfigError, match=r"lr\.end: got -2"):
        load_config(cfg, ["policy.learn.lr={start: 1, end: -2}"])


@pytest.mark.parametrize("name", shipped_configs())
def test_a_loaded_config_is_complete_as_json(name):
    cfg = load_config(name)
    assert validate(json.loads(json.dumps(cfg))) == cfg


def test_a_value_that_json_cannot_hold_is_refused():
    with pytest.raises(ConfigError, match=r"env\.kwargs.*config\.json"):
        load_config("cartpole_ppo", {"env.kwargs.reward": abs})


def test_each_load_gets_a_new_run_directory_and_creates_nothing():
    assert load_config("cartpole_ppo").run_dir != load_config("cartpole_ppo").run_dir
    assert not list(Path().iterdir())


def test_the_source_dict_is_left_alone():
    source = {"env": {"id": "CartPole-v1"}, "policy": {"type": "ppo"}}
    load_config(source, ["env.num_envs=3"])
    assert source["env"] == {"id": "CartPole-v1"}


def test_an_unknown_config_name_gets_the_nearest_one():
    with pytest.raises(ConfigError, match="Did you mean 'cartpole_ppo'"):
        load_config("cartpol_ppo")


@pytest.mark.parametrize(
    ("algorithm", "key", "advice"),
    [
        ("ppo", "target_kl", "Did you mean policy.learn.target_kl?"),
        ("dqn", "weight_decay", "Did you mean policy.learn.weight_decay?"),
        ("dqn", "target_kl", "Settings for your own code go under `custom`."),
        ("dqn", "eps.decay", "Settings for your own code go under `custom`."),
        ("dqn", "policy.eps.decay", "policy.eps has: start, end, type, steps, fraction."),
    ],
)
def test_an_unknown_key_gets_a_near_miss_or_no_suggestion(algorithm, key, advice):
    with pytest.raises(ConfigError) as raised:
        load_config({"env": {"id": "any"}, "policy": {"type": algorithm}}, {key: 1})
    assert str(raised.value) == f"{key}: unknown key. {advice}"


def test_an_algorithms_name_stands_for_its_defaults():
    overrides = ["env.id=Acrobot-v1", "run_dir=run"]
    assert load_config("dqn", overrides) == load_config({"policy": {"type": "dqn"}}, overrides)
