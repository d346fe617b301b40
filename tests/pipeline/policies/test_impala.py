"""V-trace, and how IMPALA uses its importance ratios."""

import numpy as np
import pytest
import torch

from middleware import StepCollector, vtrace_estimator
from pipeline import Batch
from pipeline.data.returns import gae, vtrace
from pipeline.envs import make_env_manager
from tests.support.helpers import config, policy_for, run


def test_vtrace_worked_by_hand():
    reward, value, last = np.array([1.0, 2, 4]), np.full(3, 2.0), np.array([False, False, True])
    rho, trace = np.array([1, 0.5, 1]), np.array([0.5, 0.25, 1])
    # The errors are 0, 1 and 2 if the last row terminates, and 3 there if it is cut.
    for terminated, advantages, targets in [
        (last, [0.375, 2, 2], [2.1875, 2.75, 4]),
        (last & False, [0.4375, 2.5, 3], [2.21875, 2.875, 5]),
    ]:
        np.testing.assert_allclose(
            vtrace(reward, value, value, terminated, last, 0.5, rho, trace), [advantages, targets]
        )


def test_on_policy_its_targets_are_those_of_gae():
    rng = np.random.default_rng(0)
    steps = (*rng.normal(size=(3, 20)), rng.random(20) < 0.2, np.arange(20) % 5 == 4)
    _, targets = vtrace(*steps, 0.9, np.ones(20), np.full(20, 0.8))
    np.testing.assert_allclose(targets, gae(*steps, 0.9, 0.8) + steps[1], atol=1e-5)


def test_the_ratio_follows_the_weights_and_cuts_the_trace_at_actions_that_became_unlikely():
    cfg = config("impala")
    policy = policy_for(cfg)
    (ctx,) = run(StepCollector(cfg, policy, make_env_manager(cfg)))
    batch = ctx.trajectories
    assert policy.importance_ratio(batch) == pytest.approx(1, abs=1e-5)
    policy.model.actor[-1].bias.data += torch.tensor([30.0, 0])
    expected = (batch.action == 0) / batch.logit.softmax(1)[:, 0]
    np.testing.assert_allclose(policy.importance_ratio(batch), expected, atol=1e-4)
    vtrace_estimator(cfg, policy)(ctx)
    corrections = (ctx.train_data.value_target - ctx.train_data.value).abs()
    assert corrections[batch.action == 1].max() < 1e-6 < corrections[batch.action == 0].min()


def test_the_policy_loss_worked_by_hand():
    policy = policy_for(config("impala", {"policy.max_rho": 1.5, "policy.learn.normalize_advantage": True}))
    for parameter in policy.model.parameters():
        parameter.data.zero_()
    rows = dict(obs=torch.zeros(2, 4), action=[0, 1], adv=[13.0, 11], value_target=[0.0, 0], logp=np.log([0.25, 1]))
    # The ratios are 2, clipped to 1.5, and 0.5; the advantages normalise to plus and minus the root of a half.
    assert policy.loss(Batch(rows), 0)[1]["policy_loss"].item() == pytest.approx(np.log(2) * (1.5 - 0.5) * 0.5**0.5 / 2)
