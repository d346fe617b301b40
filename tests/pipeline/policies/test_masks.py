"""Action masks. The env `Legal` fails on any action that its mask rules out."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from middleware import StepCollector
from pipeline import Batch, UsageError
from pipeline.envs import make_env_manager
from pipeline.policies import make_policy
from pipeline.trained.loading import load_policy
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.run_evaluation import score_run
from tests.support.helpers import config, metrics, policy_for, run, trained
from tests.support.learning import DISCRETE, ON_POLICY, play
from tests.support.networks import OBS, Scale

LEGAL = "tests.support.puzzle_envs:Legal-v0"


@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("algorithm", ON_POLICY + DISCRETE)
def test_no_illegal_action_is_taken_among_2000(algorithm, where):
    kwargs = dict(where=where, size=2000, legal=3, length=3)
    budget = {"max_env_step": 96, "policy.random_collect_size": 32, "policy.collect.n_sample": 32, "eval.every": 64}
    small = {"policy.learn.batch_size": 8} | ({"policy.atoms": 2} if algorithm in ("c51", "qrdqn") else {})
    run_dir = trained(algorithm, {"env.id": LEGAL, "env.kwargs": kwargs} | budget | small)
    assert any("eval_value" in line for line in metrics(run_dir))
    assert len(score_run(run_dir, 5, 0)) == 5
    policy = load_policy(run_dir)
    assert all(mask[0, action] for steps in play(policy, LEGAL, kwargs, 5) for _, mask, action, _ in steps)


@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("warm_up", [0, 8])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_mask_that_allows_nothing_is_an_error(algorithm, warm_up, where):
    env = {"env.id": LEGAL, "env.kwargs": dict(where=where, legal=0), "policy.random_collect_size": warm_up}
    with pytest.raises(UsageError, match=r"allows no action.*end the episode or allow a no-op"):
        trained(algorithm, env)


@pytest.mark.parametrize(
    "manager",
    [
        {"env.type": "serial", "policy.model.recurrent": "gru"},
        {"env.type": "parallel", "policy.connectors.env_to_model": ["frame_stack"]},
        {"env.type": "async"},
        {"env.type": "vector"},
    ],
    ids=lambda each: each["env.type"],
)
def test_masks_from_info_are_recorded_with_their_rows(manager):
    env = {"env.id": LEGAL, "env.kwargs": dict(size=9, length=3), "env.num_envs": 2, "policy.collect.n_sample": 20}
    cfg = config("dqn", env | manager)
    for ctx in run(StepCollector(cfg, policy_for(cfg), make_env_manager(cfg), 10), steps=3):
        rows = ctx.trajectories
        assert rows.action_mask[range(len(rows)), rows.action].all()
        assert (rows.action_mask.sum(1) == 2).all()
        assert torch.equal(rows.next_action_mask.any(1), ~rows.done)
        continued = rows.env_data_id[1:] == rows.env_data_id[:-1]
        assert torch.equal(rows.next_action_mask[:-1][continued], rows.action_mask[1:][continued])


def test_a_mask_in_stacked_observations_is_the_newest():
    env = {"env.id": LEGAL, "env.kwargs": dict(where="obs", size=50, length=4)}
    run_dir = trained("dqn", env | {"policy.connectors.env_to_model": ["frame_stack"]})
    assert len(score_run(run_dir, 5, 0)) == 5


@pytest.mark.parametrize("double", [True, False])
def test_the_target_is_that_of_the_best_legal_action(double):
    policy = make_policy(
        config("dqn", {"policy.gamma": 0.5, "policy.double": double}), OBS, spaces.Discrete(2), Scale()
    )
    row = dict(obs=[[0.0, 0]], action=[0], reward=[0.0], next_obs=[[1.0, 8]], terminated=[False], truncated=[False])
    assert policy.learn(Batch(row | {"next_action_mask": [[True, False]]}))["loss"] == pytest.approx(0.5**2 / 2)


def test_a_nested_mask_rules_out_parts_of_a_mixed_action():
    actions = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(2)]))
    mask = spaces.Dict(a=spaces.MultiBinary(3), b=spaces.Dict({"1": spaces.MultiBinary(2)}))
    policy = make_policy(config("ppo"), spaces.Dict(deep=spaces.Dict(action_mask=mask)), actions)
    given = {"a": np.tile([1, 0, 1], (99, 1)), "b": {"1": np.tile([0, 1], (99, 1))}}
    action = policy.collect({"deep": {"action_mask": given}}).action
    assert (set(action.a.tolist()), set(action.b["1"].tolist())) == ({1, 3}, {1})


def test_a_mask_of_the_wrong_size_is_refused_unless_it_is_declared_none():
    seen = spaces.Dict(action_mask=spaces.MultiBinary(3))
    with pytest.raises(UsageError, match=r"takes 2, but this one has the shape \(3,\).*action_mask=None"):
        make_policy(config("ppo"), seen, spaces.Discrete(2))
    policy = make_policy(config("ppo", {"policy.action_mask": None}), seen, spaces.Discrete(2))
    assert set(policy.collect({"action_mask": np.zeros((50, 3))}).action.tolist()) == {0, 1}


@pytest.mark.parametrize("manager", ["serial", "parallel", "vector"])
def test_a_mask_that_first_appears_late_in_an_episode_holds_at_once(manager):
    env = {"env.id": LEGAL, "env.kwargs": dict(size=99, length=6, free_steps=3), "env.type": manager, "env.num_envs": 2}
    cfg = config("ppo", env | {"policy.collect.n_sample": 24})
    [ctx] = run(StepCollector(cfg, policy_for(cfg), make_env_manager(cfg)))
    assert (ctx.trajectories.action_mask.sum(1) == 2).tolist() == ([False] * 3 + [True] * 3) * 4


def test_a_loaded_policy_values_the_best_legal_action():
    policy = TrainedPolicy(make_policy(config("dqn"), OBS, spaces.Discrete(2), Scale()))
    assert (policy.value([1, 8]), policy.value([1, 8], mask=[1, 0])) == (8, 1)
    policy.act([1, 8], mask=[1, 0])
    assert (policy.value([1, 8]), policy.value([2, 8])) == (1, 8)
