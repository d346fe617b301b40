"""The fused path against autograd, which is the reference."""

import copy
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pipeline import Batch, TrainingError, load_policy
from pipeline.fused.layers import FusedMLP
from pipeline.models.networks import mlp
from pipeline.models.optim import FlatAdam
from pipeline.policies import make_policy
from tests.helpers import ROOT, config, python, same_tensors, trained

OBS, ACTIONS = spaces.Box(-9, 9, (5,), np.float32), spaces.Discrete(3)
close = torch.testing.assert_close


def build(algorithm, overrides=None):
    return make_policy(config(algorithm, overrides), OBS, ACTIONS)


def random_batch(seed, rows=50, **more):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal((rows, *shape), np.float32)

    return Batch(
        {
            "obs": normal(5),
            "next_obs": normal(5),
            "action": rng.integers(3, size=rows),
            "reward": 2 * normal(),
            "terminated": normal() > 1,
            "logit": normal(3) / 3,
            "adv": normal(),
            "value_target": normal(),
            **more,
        }
    )


@given(
    widths=st.lists(st.integers(1, 37), min_size=2, max_size=5),
    rows=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
)
def test_outputs_and_gradients_for_any_shape(widths, rows, activation):
    torch.manual_seed(0)
    network = mlp(widths[0], widths[1:-1], widths[-1], activation)
    optimizer = FlatAdam(network.parameters(), 0.1)
    fused = FusedMLP(network, optimizer.weights, optimizer.gradient)
    for count in rows:
        x, upstream = 2 * torch.randn(count, widths[0]), torch.randn(count, widths[-1])
        expected = network(x)
        predicted = fused.predict(x.numpy())
        close(torch.from_numpy(predicted), expected)
        assert fused.argmax(x.numpy(), 0).tolist() == predicted.argmax(1).tolist()
        output, gradient = fused.forward(x.numpy())
        close(torch.from_numpy(output), expected)
        gradient[:] = upstream.numpy()
        fused.backward()
        reference = torch.autograd.grad(expected, optimizer.parameters, upstream)
        close(optimizer.gradient, torch.cat([each.reshape(-1) for each in reference]), atol=2e-5, rtol=1e-4)


def test_tanh_is_accurate_everywhere_and_passes_nan():
    network = mlp(1, [1], 1, "tanh")
    optimizer = FlatAdam(network.parameters(), 0.1)
    optimizer.weights.copy_(torch.tensor([1, 0, 1, 0]))
    x = np.concatenate([np.linspace(-12, 12, 200_001), [1e-20, 1e30, -np.inf, np.nan]]).astype(np.float32)[:, None]
    np.testing.assert_allclose(FusedMLP(network, optimizer.weights).predict(x), np.tanh(x.astype(float)), rtol=4e-7)


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", {"policy.learn.batch_size": 17, "policy.learn.entropy_weight": 0.05}),
        ("ppo", {"policy.learn.normalize_advantage": False, "policy.learn.max_grad_norm": None}),
        ("ppo", {"policy.learn.batch_size": 1, "policy.learn.epochs": 1, "policy.learn.lr": 1e-4}),
        ("dqn", {"policy.double": False, "policy.learn.max_grad_norm": 0.1}),
        ("dqn", {"policy.model.dueling": True, "policy.learn.target_update_every": 2}),
        ("dqn", {"policy.model.hidden_sizes": [], "policy.learn.max_grad_norm": None}),
    ],
    ids=str,
)
def test_metrics_gradients_weights_and_actions_match_autograd(algorithm, overrides):
    overrides = {"policy.learn.lr": 3e-3} | overrides
    fused, plain = build(algorithm, overrides), build(algorithm, overrides | {"fused": False})
    for step in range(6):
        batch = random_batch(step, **({"discount": np.linspace(0, 1, 50)} if step % 2 else {}))
        assert (fused.fused, plain.fused) == (True, False)
        close(fused.learn(batch), plain.learn(batch), atol=2e-5, rtol=1e-4)
        close(fused.optimizer.state_dict(), plain.optimizer.state_dict(), atol=1e-6, rtol=1e-3)
        close(fused.model.state_dict(), plain.model.state_dict(), atol=2e-5, rtol=1e-4)
        for obs in (batch.obs, batch.obs[:1]):
            close(dict(fused.collect(obs, eps=0.3)), dict(plain.collect(obs, eps=0.3)), atol=1e-4, rtol=1e-4)
            close(fused.value(obs), plain.value(obs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("saved_fused", [True, False])
def test_state_moves_between_the_paths(algorithm, saved_fused):
    source, other = build(algorithm, {"fused": saved_fused}), build(algorithm, {"fused": not saved_fused, "seed": 9})
    source.learn(random_batch(0))
    other.load_state_dict(source.state_dict())
    close(source.learn(random_batch(1)), other.learn(random_batch(1)), atol=1e-5, rtol=1e-4)
    close(source.model.state_dict(), other.model.state_dict())
    assert other.fused != saved_fused


def layers(policy):
    return policy.model.actor if hasattr(policy.model, "actor") else policy.model.layers


def doubled_loss(policy):
    stock = policy.loss
    policy.loss = lambda *args: (2 * stock(*args)[0], {})


CHANGES = {
    "forward hook": lambda policy: layers(policy)[0].register_forward_hook(lambda module, args, out: out + 1),
    "pre hook": lambda policy: layers(policy).register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "gradient hook": lambda policy: layers(policy)[0].weight.register_hook(torch.zeros_like),
    "frozen layer": lambda policy: layers(policy)[0].requires_grad_(False),
    "activation": lambda policy: layers(policy).__setitem__(1, nn.Sigmoid()),
    "layer": lambda policy: layers(policy).__setitem__(2, nn.Linear(16, 16)),
    "appended": lambda policy: layers(policy).append(nn.Tanh()),
    "parameter": lambda policy: setattr(layers(policy)[0], "bias", nn.Parameter(torch.ones(16))),
    "data": lambda policy: setattr(layers(policy)[0].bias, "data", torch.ones(16)),
    "forward": lambda policy: setattr(layers(policy)[1], "forward", torch.sin),
    "optimizer": lambda policy: setattr(policy, "optimizer", torch.optim.SGD(policy.model.parameters(), 0.1)),
    "loss": doubled_loss,
}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("change", CHANGES)
def test_it_steps_aside_for_a_users_change(algorithm, change):
    policies = build(algorithm), build(algorithm, {"fused": False})
    for policy in policies:
        torch.manual_seed(0)
        CHANGES[change](policy)
    fused, plain = policies
    batch, before = random_batch(0), layers(fused)[2].weight.clone()
    assert not fused.fused
    assert torch.equal(fused.greedy(batch.obs).action, plain.greedy(batch.obs).action)
    assert fused.learn(batch) == plain.learn(batch)
    assert same_tensors(fused.model.state_dict(), plain.model.state_dict())
    assert not torch.equal(layers(fused)[2].weight, before)


def test_it_comes_back_when_a_hook_is_removed_and_stays_away_from_a_subclass_loss():
    policy = build("dqn")
    CHANGES["forward hook"](policy).remove()
    assert policy.fused

    class Mine(type(policy)):
        def loss(self, batch):
            return super().loss(batch)

    assert not Mine(config("dqn"), OBS, ACTIONS).fused


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_copy_of_a_policy_learns_on_its_own_weights(algorithm):
    policy = build(algorithm)
    duplicate, before = copy.deepcopy(policy), copy.deepcopy(policy.model.state_dict())
    duplicate.learn(random_batch(0))
    assert same_tensors(policy.model.state_dict(), before)
    policy.learn(random_batch(0))
    close(duplicate.model.state_dict(), policy.model.state_dict())


@pytest.mark.parametrize(
    ("algorithm", "column"), [("ppo", "obs"), ("ppo", "adv"), ("dqn", "obs"), ("dqn", "reward"), ("dqn", "next_obs")]
)
@pytest.mark.parametrize("fused", [True, False])
def test_nan_stops_the_update_before_the_weights_change(algorithm, column, fused):
    policy, batch = build(algorithm, {"fused": fused}), random_batch(0)
    batch[column][:10] = torch.nan
    before = policy.optimizer.weights.clone()
    with pytest.raises(TrainingError, match="not finite"):
        policy.learn(batch)
    assert torch.equal(policy.optimizer.weights, before)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"action": np.full(50, 3)}, "action space"),
        ({"reward": np.ones(49)}, "50 rows"),
        ({"obs": np.ones((50, 4))}, "width"),
    ],
)
def test_a_malformed_batch_never_reaches_unchecked_memory(edit, message):
    with pytest.raises((ValueError, IndexError), match=message):
        build("dqn").learn(random_batch(0, **edit))


def test_removing_the_package_changes_nothing_but_speed(tmp_path):
    for package in ("pipeline", "middleware"):
        shutil.copytree(ROOT / package, package, ignore=shutil.ignore_patterns("fused", "__pycache__"))
    script = (
        "import sys; sys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each)]\n"
        "from tests.helpers import trained; trained('dqn', {'policy.nstep': 1}); assert 'numba' not in sys.modules\n"
        "print(trained('dqn')); assert 'pipeline.fused' not in sys.modules"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    close(
        load_policy(result.stdout.strip()).state_dict(), load_policy(trained("dqn")).state_dict(), atol=1e-4, rtol=1e-3
    )
