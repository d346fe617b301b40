"""Each algorithm learns tiny envs whose answers are known."""

import numpy as np
import pytest

from pipeline import load_policy
from tests.helpers import trained
from tests.toys import Match

OFF_POLICY = {"env.num_envs": 4, "policy.collect.n_sample": 4, "policy.learn.batch_size": 32}
SETTINGS = {
    "ppo": {"max_env_step": 6400, "policy.collect.n_sample": 64, "policy.learn.epochs": 4},
    "impala": {"max_env_step": 12800, "policy.collect.n_sample": 32},
    "dqn": OFF_POLICY | {"max_env_step": 4000, "policy.learn.target_update_every": 10},
    "sac": OFF_POLICY | {"max_env_step": 2400, "policy.learn.tau": 0.2, "policy.model.hidden_sizes": [64, 64]},
}
VARIANTS = [
    ("ppo", False, {}),
    ("ppo", False, {"fused": False}),
    ("ppo", True, {}),
    ("dqn", False, {"policy.nstep": 1, "policy.double": False}),
    ("dqn", False, {"policy.nstep": 3, "policy.model.dueling": True}),
    ("dqn", False, {"fused": False}),
    ("sac", True, {}),
    ("impala", False, {}),
    ("impala", True, {}),
]


def learn(algorithm, env, kwargs, overrides):
    common = {"env.id": f"tests.toys:{env}", "env.kwargs": kwargs, "policy.learn.lr": {"start": 1e-2, "end": 1e-3}}
    return load_policy(trained(algorithm, common | SETTINGS[algorithm] | overrides))


@pytest.mark.parametrize(("end", "value", "tolerance"), [("truncated", 10, 0.5), ("terminated", 1, 0.05)])
@pytest.mark.parametrize(("algorithm", "continuous", "overrides"), VARIANTS, ids=str)
def test_case_1_truncation_bootstraps_and_termination_does_not(algorithm, continuous, overrides, end, value, tolerance):
    no_bonus = {"policy.learn.alpha": 0} if algorithm == "sac" else {}
    policy = learn(
        algorithm, "Constant-v0", dict(end=end, continuous=continuous), {"policy.gamma": 0.9} | no_bonus | overrides
    )
    assert policy.value(np.ones(1)) == pytest.approx(value, abs=tolerance)


@pytest.mark.parametrize(("algorithm", "continuous", "overrides"), VARIANTS, ids=str)
def test_the_best_action_is_found_in_nested_and_shifted_spaces(algorithm, continuous, overrides):
    policy = learn(algorithm, "Match-v0", dict(continuous=continuous), overrides)
    actions = [policy.act(Match.showing(bit)) for bit in (0, 1)]
    assert all(map(Match(continuous).action_space.contains, actions))
    assert np.ravel(actions) == pytest.approx([2.5, 3.5] if continuous else [5, 6], abs=0.1)
