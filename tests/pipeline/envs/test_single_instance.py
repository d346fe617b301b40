"""A simulator that allows only one instance."""

import pytest

from pipeline import evaluate
from pipeline.envs import EnvError
from tests.support.evaluation_envs import HERE, OneAtATime
from tests.support.helpers import metrics, trained

ONE = {"env.id": f"{HERE}:OneAtATime", "env.num_envs": 1, "max_env_step": 128}


@pytest.mark.parametrize("kind", ["serial", "vector"])
def test_training_builds_it_once_and_eval_makes_do_with_one(kind, monkeypatch):
    monkeypatch.setattr(OneAtATime, "built", 0)
    monkeypatch.setattr(OneAtATime, "is_open", False)
    run_dir = trained("ppo", ONE | {"env.type": kind})
    assert (OneAtATime.built, OneAtATime.is_open) == (1, False)
    assert len(evaluate(run_dir, episodes=3).returns) == 3


@pytest.mark.parametrize("second", [{"eval.every": 100}, {"env.num_envs": 2}], ids=str)
def test_the_need_for_a_second_names_the_fix(second):
    with pytest.raises(EnvError, match=r"(?s)running already.*env\.type=parallel.*env\.num_envs=1 eval\.every=0"):
        trained("ppo", ONE | second)
    assert not OneAtATime.is_open


@pytest.mark.long
def test_with_a_process_for_each_it_is_evaluated_too():
    workers = {"env.type": "parallel", "env.envs_per_worker": 1, "env.num_envs": 2}
    assert "eval_value" in metrics(trained("ppo", ONE | workers | {"eval.every": 100, "eval.episodes": 2}))[-1]
