import json
import math
import shutil
from collections import Counter, defaultdict, deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from middleware import CkptSaver, StepCollector, online_logger
from pipeline import ConfigError, UsageError, load_policy, load_policy_state
from pipeline.runs.checkpoints.numbered import list_checkpoints, load_checkpoint, save_checkpoint
from pipeline.training import train
from tests.support.helpers import ROOT, Scripted, config, counters, metrics, policy_for, run, same_tensors, trained


def test_any_state_dict_survives_a_checkpoint():
    shared = torch.arange(6.0).reshape(2, 3)
    state = {
        "a.b": shared,
        "a": {"b": shared.T},
        "array": np.array([[True]]),
        "scalar": torch.tensor(2),
        "odd keys": {0: (1, "x"), (1, 2): [None], "$tensor": -math.inf},
        "big": 2**100,
        "kinds": [np.float32(0.1), deque([1], 3), Counter("aab"), defaultdict(list, a=[1])],
        "empty": torch.zeros(0, 2),
    }
    loaded = load_checkpoint(save_checkpoint(Path("all"), 1, {"mine": state}))["mine"]
    assert repr(loaded.pop("kinds")) == repr(state.pop("kinds"))
    for name in ("odd keys", "big"):
        assert loaded.pop(name) == state.pop(name)
    torch.testing.assert_close(loaded, state)


def test_a_state_that_would_need_pickle_is_named_and_leaves_nothing_behind():
    with pytest.raises(UsageError, match=r"deep\.thing, which is a set"):
        save_checkpoint(Path("all"), 1, {"mine": {"deep": {"thing": set()}}})
    assert list(Path("all").iterdir()) == []


def test_a_run_directory():
    overrides = {"checkpoint.every": 100, "checkpoint.keep": 2, "eval.every": 300, "eval.episodes": 2, "log.every": 200}
    run_dir = trained("ppo", overrides)
    assert sorted(path.name for path in run_dir.iterdir()) == [
        "best",
        "checkpoints",
        "config.json",
        "metrics.jsonl",
        "origin.json",
        "summary.json",
    ]
    assert [path.name for path in list_checkpoints(run_dir / "checkpoints")] == ["000003_step_384", "000004_step_512"]
    lines = metrics(run_dir)
    assert [(line["env_step"], "eval_value" in line) for line in lines] == [
        (128, True),
        (256, False),
        (384, True),
        (512, True),
    ]
    assert all(line["episode_return"] == line["episode_length"] and "approx_kl" in line for line in lines[1:])
    summary = json.loads((run_dir / "summary.json").read_text())
    assert summary.pop("train_seconds") > 0
    assert summary == {"format_version": 1, "env_step": 512, "train_iter": 16} | {
        name: lines[-1][name] for name in ("env_episode", "eval_value")
    }
    assert json.loads((run_dir / "config.json").read_text())["policy"] == config("ppo").policy


def test_a_run_never_overwrites_another():
    run_dir = trained("ppo")
    before = {path: path.read_bytes() for path in run_dir.rglob("*.*")}
    with pytest.raises(ConfigError, match="already holds a run"):
        trained("dqn", {"run_dir": run_dir})
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*.*")}
    with pytest.raises(ConfigError, match="can't write to"):
        trained("dqn", {"run_dir": run_dir / "config.json"})


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_one_seed_gives_one_result_whatever_is_logged_or_evaluated(algorithm):
    env = {"env.id": "tests.support.toy_envs:GlobalNoise-v0", "env.kwargs.continuous": algorithm == "sac"}
    noisy = {"eval.every": 20, "log.every": 1, "checkpoint.every": 60, "log.progress": True}
    for settings in (env, {"eval.episodes": 1}):
        quiet, busy, other = (
            load_policy(trained(algorithm, settings | extra)).state_dict() for extra in ({}, noisy, {"seed": 1})
        )
        assert same_tensors(quiet, busy)
        assert not same_tensors(quiet, other)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_a_loaded_policy_acts_as_the_trained_one_also_after_a_move(algorithm):
    cfg = config(algorithm, {"seed": 3})
    policy, env = policy_for(cfg), gym.make(cfg.env.id)
    run(CkptSaver(policy, "here"))
    loaded = load_policy(shutil.move("here", "there"))
    obs, _ = env.reset(seed=0)
    assert env.action_space.contains(loaded.act(obs))
    np.testing.assert_allclose(loaded.act(obs), policy.greedy(obs[None]).action[0], atol=1e-6)
    assert loaded.value(obs) == pytest.approx(policy.value(obs[None]).item(), abs=1e-6)
    assert same_tensors(loaded.state_dict(), policy.model.state_dict())
    with pytest.raises(UsageError, match="one observation"):
        loaded.act(obs[None])


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_loaded_policy_obeys_a_mask(algorithm):
    policy = load_policy(trained(algorithm))
    assert [policy.act(np.zeros(4), mask=mask) for mask in ([1, 0], [False, True])] == [0, 1]
    with pytest.raises(UsageError, match="allows no action"):
        policy.act(np.zeros(4), mask=[0, 0])


def test_a_users_own_policy_class_is_saved_and_logged():
    policy = Scripted()
    policy.state_dict = lambda: {"table": np.ones(2)}
    run(StepCollector(config("dqn"), policy, counters(2)), online_logger(), CkptSaver(policy, "run"))
    assert metrics("run") == [dict(env_step=4, env_episode=2, train_iter=0, episode_return=2, episode_length=2)]
    assert load_policy_state("run")["table"].tolist() == [1, 1]
    with pytest.raises(UsageError, match="load_policy_state"):
        load_policy("run")


def test_what_cannot_be_loaded_is_named():
    with pytest.raises(UsageError, match="not a run directory"):
        load_policy("nowhere")
    run_dir = trained("ppo")
    (newest,) = list_checkpoints(run_dir / "checkpoints")
    (newest / "policy.safetensors").write_bytes(b"torn")
    with pytest.raises(UsageError, match=r"policy\.safetensors is missing or damaged"):
        load_policy(run_dir)
    (newest / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match=r"format version 2.*Upgrade"):
        load_policy(run_dir)


def test_a_failed_run_leaves_no_summary():
    cfg = config("ppo", {"env.id": "tests.support.toy_envs:Broken-v0"})
    with pytest.raises(Exception, match="on fire"):
        train(cfg)
    assert not (Path(cfg.run_dir) / "summary.json").exists()


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_runs_stored_in_format_1_still_open(algorithm):
    folder = ROOT / "tests" / "stored" / "format_1"
    expected = json.loads((folder / "expected.json").read_text())[algorithm]
    policy = load_policy(folder / algorithm)
    assert policy.value(expected["obs"]) == pytest.approx(expected["value"], abs=1e-5)
    np.testing.assert_allclose(policy.act(expected["obs"]), expected["action"], atol=1e-5)
    policy.policy.load_state_dict(load_policy_state(folder / algorithm))
