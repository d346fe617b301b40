"""Evaluation on nodes of its own."""

from pipeline import load_policy
from tests.support.helpers import metrics
from tests.support.launcher import InProcessLauncher, summary

launch = InProcessLauncher()


def test_evaluator_nodes_report_the_version_that_they_scored():
    settings = ["max_env_step=4096", "eval.every=1000", "eval.episodes=2", "run_dir=run"]
    launch("cartpole_ppo", "--evaluators=1", *settings, collectors=1)
    scored = [line for line in metrics("run") if "eval_value" in line]
    assert all(line["eval_train_iter"] == line["eval_env_step"] // 256 * 20 <= line["train_iter"] for line in scored)
    assert scored[-1]["eval_env_step"] == 4096
    assert summary()["eval_value"] == scored[-1]["eval_value"]
    assert load_policy("run", best=True)
