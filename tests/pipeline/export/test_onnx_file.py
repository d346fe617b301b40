"""Exported files, run in ONNX Runtime as a user would."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from torch import nn

from middleware import CkptSaver
from pipeline import load_policy
from pipeline.connectors import Connectors
from pipeline.export import export_onnx
from tests.support.helpers import ROOT, config, policy_for, run, trained
from tests.support.outputs import Camera, doubled, refusal, rlpipe
from tests.support.puzzle_envs import Legal

STAGES = "policy.connectors.env_to_model"
BRIEF = {"max_env_step": 128, "fused": False}


@pytest.mark.long
def test_an_exported_file_takes_raw_images_and_vectors_in_batches_of_any_size():
    overrides = {
        "env.id": "tests.support.outputs:Camera-v0",
        STAGES: ["normalize_observations"],
        "policy.learn.lr": 3e-3,
    }
    run_dir = trained("ppo", BRIEF | overrides)
    result = rlpipe("export", run_dir, "--onnx", "new/policy.onnx")
    assert "input  obs.image: uint8[batch, 8, 8, 3]" in result.output
    assert "output action: float32[batch, 2]" in result.output
    assert str(ROOT).encode() not in Path("new/policy.onnx").read_bytes()
    session, policy = onnxruntime.InferenceSession("new/policy.onnx"), load_policy(run_dir)
    for rows in (1, 7):
        seen = [Camera().reset(seed=seed)[0] for seed in range(rows)]
        [actions] = session.run(["action"], {f"obs.{key}": np.stack([each[key] for each in seen]) for key in seen[0]})
        np.testing.assert_allclose(actions, [policy.act(each) for each in seen], atol=1e-4, rtol=0, strict=True)
    assert (actions.min() >= 2, actions.max() <= 4, actions.std(axis=0).min() > 1e-3) == (True, True, True)


@pytest.mark.long
def test_masks_rnn_state_and_history_are_fed_back():
    stages = ["previous_action_reward", {"type": "frame_stack", "frames": 2}]
    overrides = {"env.id": "tests.support.puzzle_envs:Legal-v0", "policy.model.recurrent": "lstm"}
    run_dir = trained("ppo", BRIEF | overrides | {STAGES: stages, "eval.every": 128, "eval.episodes": 1})
    assert rlpipe("export", run_dir, "--onnx", "policy.onnx", "--best").exit_code == 0
    session, policy, env = onnxruntime.InferenceSession("policy.onnx"), load_policy(run_dir, best=True), Legal(length=8)
    types = {"tensor(float)": np.float32, "tensor(bool)": bool, "tensor(int64)": np.int64}
    inputs = {each.name: np.zeros([1, *each.shape[1:]], types[each.type]) for each in session.get_inputs()}
    assert list(inputs) == [
        *("obs", "action_mask", "reward", "state", "history.0.prev_action", "history.0.prev_reward"),
        *("history.1.obs", "history.1.prev_action", "history.1.prev_reward", "history.started", "history.action"),
    ]
    (obs, info), reward = env.reset(seed=0), 0.0
    for _ in range(8):
        inputs |= {"obs": obs[None], "action_mask": info["action_mask"][None] > 0, "reward": np.float32([reward])}
        outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))
        [action] = outputs.pop("action")
        assert action == policy.act(obs, mask=info["action_mask"], reward=reward)
        inputs = {name.removeprefix("next_"): value for name, value in outputs.items()}
        obs, reward, _, _, info = env.step(action)


@pytest.mark.long
def test_a_network_and_a_stage_that_were_passed_in_code():
    cfg = config("dqn")
    policy = policy_for(cfg, nn.Linear(4, 2), connectors=Connectors([doubled]))
    run(CkptSaver(policy, cfg.run_dir))
    assert "export_onnx" in refusal("export", cfg.run_dir, "--onnx", "policy.onnx")
    export_onnx(cfg.run_dir, "policy.onnx", nn.Linear(4, 2), connectors=Connectors([doubled]))
    obs = np.random.default_rng(0).standard_normal((50, 4), np.float32)
    [actions] = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs})
    assert actions.tolist() == policy.greedy(obs).action.tolist()


@pytest.mark.parametrize(
    ("algorithm", "overrides", "said"),
    [
        ("dqn", {STAGES: ["tests.support.outputs:in_numpy"]}, "The stage in_numpy can't be exported"),
        (
            "dqn",
            {"policy.model.network": "tests.support.outputs:CountsRows"},
            "CountsRows can't be exported, because it fixes",
        ),
        ("sac", {STAGES: ["tests.support.outputs:centred_on_the_batch"]}, "Look at the stage centred_on_the_batch"),
        ("ippo", {}, "Pass --agent, one of: runner_0, runner_1"),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_the_older_file(algorithm, overrides, said):
    cfg = config(algorithm, overrides)
    run(CkptSaver(policy_for(cfg), cfg.run_dir))
    Path("policy.onnx").write_text("older")
    assert said in refusal("export", cfg.run_dir, "--onnx", "policy.onnx")


def test_bad_arguments_are_refused():
    run_dir = ROOT / "tests/stored/format_1/ppo"
    Path("notes.txt").write_text("mine")
    assert "is left as it is" in refusal("export", run_dir, "--onnx", "notes.txt")
    assert "Can't write" in refusal("export", run_dir, "--onnx", "notes.txt/policy.onnx")
    assert "is a folder" in refusal("export", run_dir, "--onnx", ".")
    assert "leave out --agent" in refusal("export", run_dir, "--onnx", "new/policy.onnx", "--agent", "me")
    assert "not a run directory" in refusal("export", "nowhere", "--onnx", "policy.onnx")
