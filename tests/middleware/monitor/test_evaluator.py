import json
import math
import time

import pytest

from middleware import StepCollector, interaction_evaluator
from pipeline import load_policy_state
from pipeline.envs import make_env_manager
from pipeline.training import resume_run
from tests.support.evaluation_envs import HERE
from tests.support.helpers import Scripted, config, counters, metrics, run, trained


def evaluator(env, policy=None, **settings):
    return interaction_evaluator(config("dqn", {"eval": {"every": 10} | settings}), policy or Scripted(), env)


@pytest.mark.parametrize(("episodes", "mean"), [(10, 50.5), (3, 34), (1, 1)])
def test_short_episodes_are_not_favoured(episodes, mean):
    assert run(evaluator(counters(1, 100), episodes=episodes))[0].eval_value == mean


def test_it_runs_first_periodically_and_last_and_leaves_the_policy_alone():
    policy, env = Scripted(), counters(2)
    seen = run(evaluator(env, policy), lambda ctx: setattr(ctx, "env_step", ctx.env_step + 4), steps=7)
    assert [ctx.total_step for ctx in seen if ctx.eval_value != -math.inf] == [0, 3, 5, 6]
    assert (seen[1].last_eval_value, policy.resets, env.closed) == (2, [], True)


def test_every_0_turns_it_off():
    assert run(evaluator(counters(2), every=0))[0].eval_value == -math.inf


def test_stop_value_ends_the_run_but_not_before_an_update():
    def advance(ctx):
        ctx.env_step, ctx.train_iter = 10 * ctx.total_step, ctx.total_step // 2

    assert len(run(advance, evaluator(counters(2), stop_value=2), steps=9)) == 3
    assert len(run(advance, evaluator(counters(2), stop_value=2.5), steps=9)) == 9
    assert metrics(trained("ppo", {"eval.every": 1, "eval.stop_value": 1}))[-1]["env_step"] == 128


def test_an_env_with_no_time_limit_cannot_hang_evaluation():
    cfg = config(
        "dqn",
        {"env.id": "tests.support.toy_envs:Counter-v0", "env.kwargs.length": 10**9, "eval": dict(max_episode_steps=30)},
    )
    with pytest.warns(UserWarning, match=r"eval\.max_episode_steps"):
        assert run(interaction_evaluator(cfg, Scripted(), make_env_manager(cfg, evaluation=True)))[0].eval_value == 30


def test_train_seconds_leave_evaluation_out(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Timed(Scripted):
        def collect(self, obs, seconds=1):
            now[0] += seconds
            return super().collect(obs)

        def greedy(self, obs):
            return self.collect(obs, 1000)

    collector = StepCollector(config("dqn"), Timed(), counters(3))
    seen = run(evaluator(counters(2), Timed(), every=1), collector, lambda ctx: ctx.clock.mark(), steps=3)
    assert seen[-1].clock.seconds == 11, "of 12 inferences, the first comes before the first env step"


def test_an_evaluator_before_the_learner_ends_the_run_with_the_weights_that_reached_the_stop_value():
    run_dir = trained("ppo", {"recipe": f"{HERE}:evaluator_first", "eval.every": 1, "eval.stop_value": 1})
    summary, scored = json.loads((run_dir / "summary.json").read_text()), metrics(run_dir)[-1]
    assert (summary["env_step"], summary["eval_value"]) == (128, scored["eval_value"])
    assert load_policy_state(run_dir)["updates"] == summary["train_iter"] == metrics(run_dir)[0]["train_iter"]
    assert resume_run(run_dir)["env_step"] == 128
