"""A signal stops an evaluation, and the resumed run makes up for it."""

from pathlib import Path

import pytest

from pipeline.runs.checkpoints.numbered import list_checkpoints, load_checkpoint
from pipeline.training import resume_run, train
from tests.support.evaluation_envs import HERE
from tests.support.helpers import long_case, metrics
from tests.support.resumable import outcome, resumable

FIRST = {"recipe": f"{HERE}:evaluator_first"}


def signalling(overrides):
    wrappers = [f"{HERE}:Signals", "gymnasium.wrappers:NormalizeObservation"]
    brief = {"eval.every": 28, "max_env_step": 80, "checkpoint.every": 0, "fused": False, "policy.learn.epochs": 1}
    return resumable("ppo", {"env.wrappers": wrappers} | brief | overrides)


def stopped_in_evaluation(number, overrides, monkeypatch):
    monkeypatch.setattr("middleware.monitor.postponed_evaluations.GRACE_SECONDS", 0)
    monkeypatch.setenv("SIGNAL_AT", str(number))
    with pytest.raises(SystemExit, match="143"):
        train(cfg := signalling(overrides))
    return Path(cfg.run_dir)


def best_of(run_dir):
    best = load_checkpoint(list_checkpoints(Path(run_dir, "best"))[-1])
    return best["evaluation"], best["counters"], best["policy"]["updates"]


@pytest.mark.parametrize(("number", "overrides"), [(2, {}), long_case(4, {}), (2, FIRST), long_case(4, FIRST)], ids=str)
def test_the_cut_evaluation_does_not_count_and_the_run_ends_as_an_unbroken_one(number, overrides, monkeypatch):
    summary = train(unbroken := signalling(overrides))
    run_dir = stopped_in_evaluation(number, overrides, monkeypatch)
    assert sum("eval_value" in line for line in metrics(run_dir)) == number - 1
    assert not (run_dir / "summary.json").exists()
    assert resume_run(run_dir)["eval_value"] == summary["eval_value"]
    assert (outcome(run_dir), best_of(run_dir)) == (outcome(unbroken.run_dir), best_of(unbroken.run_dir))


@pytest.mark.long
@pytest.mark.parametrize("overrides", [{}, FIRST], ids=str)
def test_a_postponed_evaluation_that_reaches_the_stop_value_ends_the_run_with_its_weights(overrides, monkeypatch):
    # `Signals` pays more in each evaluation, so this value is first reached in the third.
    train(whole := signalling(overrides))
    scores = [line["eval_value"] for line in metrics(whole.run_dir) if "eval_value" in line]
    overrides = overrides | {"eval.stop_value": scores[2]}
    summary = train(unbroken := signalling(overrides))
    run_dir = stopped_in_evaluation(3, overrides, monkeypatch)
    assert resume_run(run_dir) | {"train_seconds": 0} == summary | {"train_seconds": 0}
    assert outcome(run_dir)[:2] == outcome(unbroken.run_dir)[:2]
