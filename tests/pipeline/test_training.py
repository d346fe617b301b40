"""What `train` takes as a config."""

import json
from pathlib import Path

import pytest
from easydict import EasyDict

from pipeline import ConfigError, load_config
from pipeline.training import train

HAND_MADE = {"env": {"id": "CartPole-v1"}, "policy": {"type": "ppo"}, "custom": {"note": 1}}
BRIEF = {
    "max_env_step": 16,
    "policy.collect.n_sample": 16,
    "policy.learn.batch_size": 16,
    "policy.learn.epochs": 1,
    "eval.every": 0,
    "log.progress": False,
    "run_dir": "run",
}


def written():
    Path("mine.py").write_text(f"config = {HAND_MADE}")
    return Path("mine.py")


def stored(name):
    return json.loads(Path("run", name).read_text())


@pytest.mark.parametrize(
    "source",
    [lambda: "cartpole_ppo", written, lambda: HAND_MADE, lambda: load_config(HAND_MADE)],
    ids=["name", "path", "dict", "loaded"],
)
def test_train_takes_any_kind_of_config_with_overrides(source):
    assert train(source(), BRIEF).items() <= stored("summary.json").items()
    assert stored("summary.json")["env_step"] == 16


def test_a_hand_made_config_with_a_custom_key_is_validated_and_run():
    made = EasyDict(HAND_MADE, max_env_step=16, run_dir="run", eval={"every": 0}, log={"progress": False})
    made.policy.update(collect={"n_sample": 16}, learn={"batch_size": 16, "epochs": 1}, gama=0.9)
    with pytest.raises(ConfigError, match=r"Did you mean policy\.gamma"):
        train(made)
    made.policy.pop("gama")
    assert (train(made)["train_iter"], stored("config.json")["custom"]) == (1, {"note": 1})


def test_overrides_leave_a_loaded_config_as_it_was_and_the_run_still_knows_its_file():
    cfg = load_config(written())
    train(cfg, BRIEF)
    assert (cfg.max_env_step, stored("origin.json")["config_file"]) == (100_000, str(Path("mine.py").resolve()))
