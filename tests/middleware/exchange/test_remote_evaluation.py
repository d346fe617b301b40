"""Evaluation on nodes of its own."""

import pytest

from pipeline import load_policy
from tests.support.helpers import metrics, same_tensors
from tests.support.launcher import InProcessLauncher, summary

launch = InProcessLauncher()


@pytest.mark.long
def test_evaluator_nodes_report_the_version_that_they_scored():
    settings = ["max_env_step=4096", "eval.every=1000", "eval.episodes=2", "run_dir=run"]
    launch("cartpole_ppo", "--evaluators=1", *settings, collectors=1)
    scored = [line for line in metrics("run") if "eval_value" in line]
    assert all(line["eval_train_iter"] == line["eval_env_step"] // 256 * 20 <= line["train_iter"] for line in scored)
    assert scored[-1]["eval_env_step"] == 4096
    assert summary()["eval_value"] == scored[-1]["eval_value"]
    assert load_policy("run", best=True)


@pytest.mark.long
def test_the_run_ends_with_the_weights_that_reached_the_stop_value():
    settings = ["max_env_step=10000000", "eval.every=256", "eval.episodes=50", "eval.stop_value=1", "run_dir=run"]
    launch("cartpole_ppo", "--evaluators=1", *settings, collectors=1)
    [scored] = [line for line in metrics("run") if "eval_value" in line]
    assert scored["eval_train_iter"] < scored["train_iter"]
    assert summary()["eval_value"] == scored["eval_value"]
    assert same_tensors(load_policy("run").state_dict(), load_policy("run", best=True).state_dict())
