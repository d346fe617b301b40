"""The runs that a release made still load, act as they did, and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from pipeline import load_policy
from tests.release.commands import installed
from tests.release.record import RELEASES, RUNS

EXPECTED = [each for release in RELEASES for each in sorted((RUNS.parent / release.name).glob("*.expected.jsonl"))]
STORED = [each.with_name(each.name.partition(".")[0]) for each in EXPECTED]
LONG = {"launched"}  # It starts processes.


def label(run):
    return f"{run.parent.name}-{run.name}"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def components(run):
    return set(json.loads(max(run.glob("checkpoints/*/manifest.json")).read_text())["components"])


def test_each_family_has_a_stored_run():
    assert {"recurrent_ppo", "rainbow", "offline", "team", "script", "launched"} <= {each.name for each in STORED}


@pytest.mark.parametrize("run", STORED, ids=label)
def test_a_stored_run_acts_as_it_did(run):
    policy, steps = load_policy(run), lines(run.with_suffix(".expected.jsonl"))
    assert len({str(step["action"]) for step in steps}) > 1
    for _ in range(2):  # The second episode starts as the first only if `reset` clears what the policy remembers.
        for step in steps:
            agent = {"agent": step["agent"]} if "agent" in step else {}
            action = policy.act(step["obs"][step["agent"]] if agent else step["obs"], **agent)
            np.testing.assert_allclose(action, step["action"], atol=1e-4)
            assert policy.value(step["obs"], **agent) == pytest.approx(step["value"], rel=1e-4, abs=1e-5)
        policy.reset()


@pytest.mark.filterwarnings("ignore:The old environment creation API:DeprecationWarning")  # PettingZoo's.
@pytest.mark.parametrize(
    "stored", [pytest.param(run, marks=[pytest.mark.long] * (run.name in LONG), id=label(run)) for run in STORED]
)
def test_a_stored_run_resumes_with_all_of_its_state(stored, caplog):
    run = Path(shutil.copytree(stored, stored.name))
    for file in [*stored.parent.glob("*.py"), *stored.parent.glob("*.npz")]:  # Its script or its dataset.
        shutil.copy(file, ".")
    before, logged = json.loads((run / "summary.json").read_text()), lines(run / "metrics.jsonl")
    target = before["env_step"] + 32

    # At this rate, the weights stay near the stored ones on any CPU.
    result = CliRunner().invoke(
        installed(), ["resume", str(run), f"max_env_step={target}", "policy.learn.lr=1e-9"], catch_exceptions=False
    )

    assert result.exit_code == 0, result.output
    assert "not restored" not in caplog.text.lower()
    assert "only the policy and the counters" not in caplog.text
    # Some states may be missing without a warning, so a renamed one shows only here.
    assert components(stored) <= components(run)
    after, now = json.loads((run / "summary.json").read_text()), lines(run / "metrics.jsonl")
    assert after["env_step"] == target
    assert now[: len(logged)] == logged
    first = now[len(logged)]
    assert before["env_step"] < first["env_step"]
    assert before["train_iter"] < first["train_iter"] <= after["train_iter"]
    assert before["env_episode"] <= first["env_episode"]
    if stored.name == "script":
        assert first["rows"] == first["env_step"]
    old, new = (dict(load_policy(each).policy.model.named_parameters()) for each in (stored, run))
    torch.testing.assert_close(new, old, atol=1e-5, rtol=0)
