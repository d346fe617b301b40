"""`load_policy`, and the policy that it returns."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from middleware import CkptSaver
from pipeline import UsageError, load_policy, load_policy_state
from pipeline.runs.checkpoints.numbered import list_checkpoints
from pipeline.training import train
from tests.support.helpers import (
    ROOT,
    config,
    policy_for,
    python,
    run,
    same_tensors,
    trained,
    untrained_run,
)
from tests.support.resumable import resumable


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
    np.testing.assert_array_equal(loaded.act(obs[None]), [loaded.act(obs)], strict=True)
    for misshapen in (obs[None, None], obs[:, None], obs[1:], obs[None][:0]):
        with pytest.raises(UsageError, match="one observation"):
            loaded.act(misshapen)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_loaded_policy_obeys_a_mask(algorithm):
    policy = load_policy(trained(algorithm))
    assert [policy.act(np.zeros(4), mask=mask) for mask in ([1, 0], [False, True])] == [0, 1]
    with pytest.raises(UsageError, match="allows no action"):
        policy.act(np.zeros(4), mask=[0, 0])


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


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_runs_stored_in_format_1_still_open(algorithm):
    folder = ROOT / "tests" / "stored" / "format_1"
    expected = json.loads((folder / "expected.json").read_text())[algorithm]
    policy = load_policy(folder / algorithm)
    assert policy.value(expected["obs"]) == pytest.approx(expected["value"], abs=1e-5)
    np.testing.assert_allclose(policy.act(expected["obs"]), expected["action"], atol=1e-5)
    policy.policy.load_state_dict(load_policy_state(folder / algorithm))


@pytest.mark.long
def test_a_stock_policy_loads_without_its_env_its_recipe_or_pickle():
    train(cfg := resumable("sac", {"policy.connectors.env_to_model": ["normalize_observations"]}))
    stored = Path(cfg.run_dir, "config.json")
    stored.write_text(stored.read_text().replace("tests.", "gone.").replace('"cpu"', '"cuda"'))
    script = (
        "import sys, pipeline.trained.loading\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit('unpickled'))\n"
        f"print(pipeline.load_policy({cfg.run_dir!r}).value([0, 0, 0])); assert 'ray' not in sys.modules"
    )
    assert float(python("-c", script).stdout) == pytest.approx(load_policy(cfg.run_dir).value([0, 0, 0]))


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_a_loaded_policy_can_be_sent_to_another_process(algorithm):
    policy = load_policy(untrained_run(algorithm, {"policy.learn.lr": dict(start=1e-3, end=0)}))
    obs = np.linspace(-1, 1, 60, dtype=np.float32).reshape(-1, 3 if algorithm == "sac" else 4)
    assert np.array_equal(pickle.loads(pickle.dumps(policy)).act(obs), policy.act(obs))
