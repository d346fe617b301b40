"""Which weights `CkptSaver` saves, and which it refuses to."""

from pathlib import Path

import numpy as np
import pytest
import torch

import middleware as mw
from pipeline import TrainingError, declare, load_policy, load_policy_state
from pipeline.envs import make_env_manager
from pipeline.replay import ReplayBuffer
from pipeline.runs.checkpoints.numbered import list_checkpoints
from tests.support.helpers import policy_for, run, same_tensors
from tests.support.resumable import resumable


def test_the_best_checkpoint_holds_the_weights_that_were_evaluated():
    cfg, evaluated = resumable("ppo", {"eval.every": 1}), []
    policy = policy_for(cfg)

    @declare()
    def note(ctx):
        evaluated.append((ctx.eval_value, {name: each.clone() for name, each in policy.model.state_dict().items()}))

    evaluator = mw.interaction_evaluator(cfg, policy, make_env_manager(cfg, evaluation=True))
    learner = mw.gae_estimator(cfg, policy), mw.multistep_trainer(policy)
    collector = mw.StepCollector(cfg, policy, make_env_manager(cfg))
    last = run(collector, evaluator, note, *learner, mw.CkptSaver(policy, "run"), steps=9)[-1]
    score, weights = max(evaluated, key=lambda each: each[0])
    assert last.eval_value < score  # So the best is one that the same iteration's update moved on from.
    assert same_tensors(load_policy("run", best=True).state_dict(), weights)
    assert len(list_checkpoints(Path("run/best"))) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        *((algorithm, {"fused": fused}) for algorithm in ("ppo", "dqn") for fused in (True, False)),
        ("sac", {}),
        ("dqn", {"policy.model.network": "tests.support.networks:OwnQ"}),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_loss_that_is_not_finite_stops_the_run_before_any_harm(algorithm, overrides, bad):
    cfg = resumable(algorithm, overrides)
    policy = policy_for(cfg)

    @declare()
    def poison(ctx):
        if ctx.total_step == 3:
            ctx.train_data["value_target" if algorithm == "ppo" else "reward"][:] = bad

    if algorithm == "ppo":
        prepare = [mw.gae_estimator(cfg, policy)]
    else:
        prepare = [mw.data_pusher(cfg, buffer := ReplayBuffer.from_config(cfg)), mw.offpolicy_data_fetcher(cfg, buffer)]
    collector, saver = mw.StepCollector(cfg, policy, make_env_manager(cfg)), mw.CkptSaver(policy, "run")
    with pytest.raises(TrainingError, match="loss is not finite"):
        run(collector, *prepare, poison, mw.trainer(cfg, policy), saver, steps=5)
    assert same_tensors(policy.model.state_dict(), load_policy_state("run")["model"])


def test_weights_that_went_bad_elsewhere_are_not_saved():
    cfg = resumable("ppo")
    policy = policy_for(cfg)

    @declare()
    def spoil(ctx):
        ctx.env_step += 10
        if ctx.total_step == 2:
            next(policy.model.parameters()).data[0] = torch.nan

    with pytest.raises(TrainingError, match="is not finite, so it was not saved"):
        run(spoil, mw.CkptSaver(policy, "run", keep=1), steps=3)
    assert all(each.isfinite().all() for each in load_policy("run").state_dict().values())
