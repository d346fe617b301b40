"""The fused path of policies against eager torch, which is the reference."""

import copy
import re
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces
from torch import nn

from pipeline import Batch, TrainingError, load_policy
from pipeline.cli.main import main
from pipeline.data.batch import to_dict
from pipeline.policies import PPOPolicy, SACPolicy, make_policy
from tests.support.helpers import ROOT, config, long_case, long_unless, python, same_tensors, trained

OBS, ACTIONS, BOX = spaces.Box(-9, 9, (5,), np.float32), spaces.Discrete(3), spaces.Box(-2, 4, (2,), np.float32)
ALGORITHMS = ["ppo", "ppo box", "dqn", "sac box", "td3 box"]
close = torch.testing.assert_close


def build(algorithm, overrides=None):
    return make_policy(config(algorithm.split()[0], overrides), OBS, BOX if "box" in algorithm else ACTIONS)


def batch_for(algorithm, seed, rows=50, **more):
    if "box" not in algorithm:
        return random_batch(seed, rows, **more)
    action, mean, log_std = np.random.default_rng(seed).uniform(-1, 1, (3, rows, 2)).astype(np.float32)
    return random_batch(seed, rows, action=3 * action + 1, mean=mean / 5, log_std=log_std / 5, **more)


def learned(policy):
    state = policy.state_dict()
    return {"model": state["model"]} | {name: part for name, part in state["parts"].items() if name != "exploration"}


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
            "value": normal(),
            **more,
        }
    )


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", {"policy.learn.batch_size": 17, "policy.learn.entropy_weight": 0.05}),
        ("ppo", {"policy.learn.normalize_advantage": False, "policy.learn.max_grad_norm": None}),
        ("ppo", {"policy.learn.batch_size": 1, "policy.learn.epochs": 1, "policy.learn.lr": 1e-4}),
        ("dqn", {"policy.double": False, "policy.learn.max_grad_norm": 0.1}),
        ("dqn", {"policy.model.dueling": True, "policy.learn.target_update_every": 2}),
        ("dqn", {"policy.model.hidden_sizes": [], "policy.learn.max_grad_norm": None}),
        ("ppo box", {"policy.learn.batch_size": 17, "policy.learn.entropy_weight": 0.05}),
        ("ppo box", {"policy.model.log_std_init": -0.3, "policy.model.activation": "relu"}),
        ("a2c", {"policy.learn.normalize_advantage": True}),
        ("a2c box", {}),
        ("impala", {"policy.max_rho": 1.2}),
        ("impala box", {}),
        ("sac box", {"policy.learn.tau": 0.3}),
        ("sac box", {"policy.learn.alpha": 0.2, "policy.learn.auto_alpha": False, "policy.learn.max_grad_norm": 0.1}),
        ("sac box", {"policy.learn.alpha": 0, "policy.model.activation": "tanh"}),
        ("td3 box", {"policy.learn.tau": 0.3, "policy.learn.target_noise": 0.7, "policy.learn.target_noise_clip": 1}),
        ("ddpg box", {"policy.learn.max_grad_norm": 0.1}),
        *((each, {}) for each in ("c51", "qrdqn", "discrete_sac", "cql box", "iql box")),
        long_case(
            "dqn", {"policy.value_rescaling": True, "policy.model.dueling": True, "policy.model.stream_sizes": [8]}
        ),
        long_case("cql box", {"policy.learn.target_gap": 0.5}),
        *(long_case(each, {}) for each in ("pqn", "tqc box", "xqc box", "td3_bc box")),
        long_case("crossq box", {"policy.model.renorm_warmup": 2, "policy.learn.lr": 1e-4}),
        ("dqn", {"policy.model.norm": "layer", "policy.model.noisy": True, "policy.model.activation": "gelu"}),
        ("sac box", {"policy.model.dropout": 0.1, "policy.model.norm": "layer", "policy.model.critics": 3}),
        ("ppo", {"policy.learn.value_clip": 0.1, "policy.learn.adaptive_kl": 0.01, "policy.learn.epochs": 2}),
    ],
    ids=str,
)
def test_metrics_gradients_weights_and_actions_match_autograd(algorithm, overrides):
    overrides = {"policy.learn.lr": 3e-3} | overrides
    fused, plain = build(algorithm, overrides), build(algorithm, overrides | {"fused": False})
    for step in range(6):
        more = [{}, {"discount": np.linspace(0, 1, 50)}, {"priority_weight": np.linspace(0.1, 1, 50)}][step % 3]
        batch = batch_for(algorithm, step, **more)
        close(fused.learn(batch), plain.learn(batch), atol=2e-5, rtol=1e-4)
        assert (fused.fused, plain.fused) == (True, False)
        for name, part in learned(fused).items():
            atol, rtol = (1e-6, 1e-3) if "optimizer" in name else (2e-5, 1e-4)
            close(part, learned(plain)[name], atol=atol, rtol=rtol)
        many = batch_for(algorithm, step, rows=64).obs  # Only usual numbers of rows are compiled.
        for obs in (many, batch.obs[:1]):
            close(dict(fused.collect(obs, eps=0.3)), dict(plain.collect(obs, eps=0.3)), atol=1e-4, rtol=1e-4)
        close(fused.value(many), plain.value(many), atol=1e-4, rtol=1e-4)
    assert {reason for each in fused.fast_path.values() for reason in each.calls} == {None}


def test_a_schedule_that_an_update_reads_is_followed_without_leaving_the_fused_path():
    class Surplus(SACPolicy):
        def gradient_step(self, optimizer, loss, *, clip=True):
            if optimizer is self.alpha_optimizer:  # Its loss is log(alpha) * (entropy - target).
                self.surplus.copy_(loss.detach() / self.temperature["log_alpha"].detach().sum())
            return super().gradient_step(optimizer, loss, clip=clip)

    target = dict(start=2, end=-6, steps=60, type="cosine")
    policy = Surplus(config("sac", {"policy.learn.alpha": 0.1, "policy.learn.target_entropy": target}), OBS, BOX)
    policy.surplus, targets = torch.zeros(()), []
    for step in range(70):
        policy.set_step(step)
        targets.append(policy.learn(batch_for("box", step))["entropy"] - policy.surplus.item())
    # At a third, half a cosine wave has come a quarter of the way.
    assert targets[::10] == pytest.approx([2, 1.4641, 0, -2, -4, -5.4641, -6], abs=1e-4)
    assert policy.fast_path["update"].calls == {None: 70}


def test_sac_passes_no_gradient_to_a_log_std_beyond_its_bounds():
    policies = build("sac box"), build("sac box", {"fused": False})
    for policy in policies:
        policy.model.actor.layers[-1].bias.data[2:] = torch.tensor([-30, 2])
        policy.learn(batch_for("box", 0))
    close(*(policy.actor_optimizer.mean for policy in policies), atol=1e-6, rtol=1e-3)
    assert policies[0].fused
    assert policies[0].actor_optimizer.mean[-2] == 0 != policies[0].actor_optimizer.mean[-1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("saved_fused", [True, False])
def test_state_moves_between_the_paths(algorithm, saved_fused):
    source, other = build(algorithm, {"fused": saved_fused}), build(algorithm, {"fused": not saved_fused, "seed": 9})
    source.learn(batch_for(algorithm, 0))
    other.load_state_dict(source.state_dict())
    close(source.learn(batch_for(algorithm, 1)), other.learn(batch_for(algorithm, 1)), atol=1e-5, rtol=1e-4)
    close(source.model.state_dict(), other.model.state_dict())
    assert other.fused != saved_fused


def layers(policy):
    if hasattr(policy, "critic_optimizer"):
        return policy.model.critic.members[0]
    return policy.model.actor if hasattr(policy.model, "actor") else policy.model.layers


def other_optimizer(policy):
    name = "optimizer" if hasattr(policy, "optimizer") else "critic_optimizer"
    setattr(policy, name, torch.optim.SGD(layers(policy).parameters(), 0.1))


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
    "optimizer": other_optimizer,
    "loss": doubled_loss,
}


@pytest.mark.parametrize(
    ("algorithm", "change"),
    [
        long_unless(each == "dqn", each, change)
        for each in ALGORITHMS
        for change in CHANGES
        if change != "loss" or each[:3] in ("ppo", "dqn")
    ],
)
def test_a_users_change_in_mid_run_is_heeded_and_compiled(algorithm, change):
    policies, batch = (build(algorithm), build(algorithm, {"fused": False})), batch_for(algorithm, 0)
    for policy in policies:
        policy.learn(batch), policy.greedy(batch.obs)
        torch.manual_seed(0)
        CHANGES[change](policy)
    fused, plain = policies
    before = layers(fused)[2].weight.clone()
    close(fused.greedy(batch.obs).action, plain.greedy(batch.obs).action)
    close(fused.learn(batch), plain.learn(batch), atol=2e-5, rtol=1e-4)
    close(fused.model.state_dict(), plain.model.state_dict())
    assert not torch.equal(layers(fused)[2].weight, before)
    assert set(fused.fast_path["update"].calls) == {None}


def test_policy_fused_foresees_the_next_update_without_touching_the_policy():
    class Talkative(nn.ReLU):
        def forward(self, x):
            return x * x.sum().tolist()

    policy, untouched, seen = build("dqn"), build("dqn"), []
    assert policy.fused
    layers(policy)[1] = Talkative()
    assert not policy.fused
    layers(policy)[1] = layers(untouched)[1]
    assert policy.fused
    stock, policy.learn = policy.learn, lambda batch: seen.append(batch) or stock(batch)
    assert policy.fused
    assert not seen
    del policy.learn
    close(learned(policy), learned(untouched), atol=0, rtol=0)
    assert policy.learn(random_batch(0)) == untouched.learn(random_batch(0))

    class Pessimist(SACPolicy):
        def critic_loss(self, batch, q, target):
            return super().critic_loss(batch, q, target - 1)

    assert Pessimist(config("sac"), OBS, BOX).fused


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("sac", {"policy.model.norm": "batch", "policy.model.dropout": 0.2}),
        ("ppo", {"policy.learn.optimizer": "adamw", "policy.learn.lr": {"start": 1e-3, "end": 0}}),
        ("ppo", {"policy.model.recurrent": "gru", "policy.model.max_seq_len": 4}),
        long_case("dqn", {"policy.model.recurrent": "lstm", "policy.model.burn_in": 2}),
        ("ippo", {}),
    ],
    ids=str,
)
def test_a_run_says_that_it_was_fused(algorithm, overrides, capsys):
    trained(algorithm, overrides | {"profile": True})
    lines = re.findall(r"Policy.*, (update|act), [\d,]+ calls: fused", capsys.readouterr().err)
    assert set(lines) == {"update", "act"}


def test_mixed_actions_match_autograd():
    actions = spaces.Dict(move=BOX, choice=spaces.MultiDiscrete([2, 3]))
    policies = [make_policy(config("ppo", {"fused": fused}), OBS, actions) for fused in (True, False)]
    batch = random_batch(0)
    close(*(outputs := [to_dict(policy.collect(batch.obs)) for policy in policies]))
    close(*(policy.learn(Batch(to_dict(batch) | outputs[0])) for policy in policies), atol=2e-5, rtol=1e-4)
    assert set(policies[0].fast_path["update"].calls) == {None}


def test_check_names_the_line_that_keeps_an_update_eager(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pipeline.policies import PPOPolicy\n"
        "class Mine(PPOPolicy):\n"
        "    def policy_loss(self, logp, *rest):\n"
        "        return super().policy_loss(logp if logp.min() < -9 else 2 * logp, *rest)\n"
        "config = dict(env=dict(id='CartPole-v1'), policy=dict(type='mine:Mine'))\n"
    )
    said = CliRunner().invoke(main, ["check", "mine.py"]).output
    assert re.search(r"Mine, update: eager, because it branches on a tensor.*mine.py, line 4", said), said
    assert "Mine, act: fused\n" in said
    assert "eager, because fused is false" in CliRunner().invoke(main, ["check", "mine.py", "fused=false"]).output


@pytest.mark.parametrize("fused", [True, False])
def test_a_failed_update_leaves_the_batch_statistics_alone(fused):
    policy, batch = build("dqn", {"policy.model.norm": "batch", "fused": fused}), random_batch(0)
    policy.learn(batch)
    before, batch.obs[0] = copy.deepcopy(learned(policy)), torch.inf
    with pytest.raises(TrainingError, match="loss is not finite"):
        policy.learn(batch)
    close(learned(policy), before, atol=0, rtol=0)


def test_masked_actions_and_logits_of_minus_infinity_stay_harmless():
    policies = build("ppo"), build("ppo", {"fused": False})
    batch = random_batch(0, action=np.zeros(50, int), action_mask=np.arange(150).reshape(50, 3) % 6 != 1)
    for policy in policies:
        layers(policy).register_forward_hook(
            lambda module, args, out: out.masked_fill(torch.arange(3) == 2, -torch.inf)
        )
    close(*(policy.learn(batch) for policy in policies), atol=2e-5, rtol=1e-4)
    assert policies[0].fused


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="the CPU has no bfloat16")
@pytest.mark.parametrize("fused", [True, False])
def test_bfloat16_changes_an_update_a_little_and_keeps_the_weights_in_float32(fused):
    wide, batch = {"policy.model.hidden_sizes": [64, 64], "fused": fused}, batch_for("box", 0, rows=64)
    exact, rounded = build("sac box", wide), build("sac box", wide | {"precision": "bfloat16"})
    exact.learn(batch), rounded.learn(batch)
    gradients = [each.critic_optimizer.gradient for each in (exact, rounded)]
    assert 1e-4 < torch.dist(*gradients) / gradients[0].norm() < 0.05
    assert {each.dtype for each in rounded.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_copy_of_a_policy_learns_on_its_own_weights(algorithm):
    policy = build(algorithm)
    duplicate, before = copy.deepcopy(policy), copy.deepcopy(policy.model.state_dict())
    duplicate.learn(batch_for(algorithm, 0))
    assert same_tensors(policy.model.state_dict(), before)
    policy.learn(batch_for(algorithm, 0))
    close(duplicate.model.state_dict(), policy.model.state_dict())


@pytest.mark.parametrize(
    ("algorithm", "column"),
    [
        (each, column)
        for each in ALGORITHMS
        for column in (["obs", "adv"] if "ppo" in each else ["obs", "reward", "next_obs"])
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_nan_stops_the_update_before_the_weights_change(algorithm, column, fused):
    policy, batch = build(algorithm, {"fused": fused}), batch_for(algorithm, 0)
    batch[column][:10] = torch.nan
    before = copy.deepcopy(learned(policy))
    with pytest.raises(TrainingError, match="not finite"):
        policy.learn(batch)
    close(learned(policy), before, atol=0, rtol=0)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@pytest.mark.parametrize(
    "edit", [{"action": np.full(50, 3)}, {"obs": np.ones((50, 4), np.float32)}], ids=["action", "obs"]
)
def test_a_malformed_batch_never_reaches_unchecked_memory(algorithm, edit):
    policy = build(algorithm)
    policy.learn(random_batch(0))
    with pytest.raises((RuntimeError, IndexError), match=r"out of bounds|shapes cannot be multiplied"):
        policy.learn(random_batch(0, logit=np.zeros((50, 5), np.float32), **edit))


class OneByOne(PPOPolicy):
    def continues_epochs(self, metrics):
        return True


class Annealing(PPOPolicy):
    def loss(self, rows, clip_ratio):
        loss, metrics = super().loss(rows, clip_ratio)
        return loss / (1 + self.updates), metrics


class AnnealingOneByOne(OneByOne, Annealing):
    pass


def in_minibatches(kind, rows=10, epochs=3):
    return kind(config("ppo", {"policy.learn.batch_size": rows, "policy.learn.epochs": epochs}), OBS, ACTIONS)


def calls_from_python(policy):
    """`update_targets` follows each update that native code has not repeated."""
    return sum(policy.fast_path["update_targets"].calls.values())


@pytest.mark.parametrize(
    ("kinds", "rows", "epochs", "calls"),
    [
        ((PPOPolicy, OneByOne), 50, 60, 2),  # 300 updates, with a pause after the 256th to flush denormals.
        ((PPOPolicy, OneByOne), 48, 2, 8),  # Each epoch has 9, 10, 9, 10 and 10 rows, and the last repeats its like.
        ((Annealing, AnnealingOneByOne), 50, 2, 10),
    ],
    ids=["even", "uneven", "reads updates"],
)
def test_minibatches_in_one_native_call_give_the_bits_of_one_by_one(kinds, rows, epochs, calls):
    repeating, plain = (in_minibatches(kind, epochs=epochs) for kind in kinds)
    assert repeating.learn(random_batch(0, rows)) == plain.learn(random_batch(0, rows))
    assert (calls_from_python(repeating), calls_from_python(plain)) == (calls, 5 * epochs)
    assert repeating.fast_path["update"].calls == {None: 5 * epochs} == {None: repeating.updates}
    close(learned(repeating), learned(plain), atol=0, rtol=0)
    assert repeating.learn_rng.random() == plain.learn_rng.random()


@pytest.mark.parametrize(("column", "value", "error"), [("adv", torch.nan, TrainingError), ("action", 3, RuntimeError)])
def test_a_bad_row_in_a_later_minibatch_stops_the_repeated_updates_there(column, value, error):
    repeating, plain = map(in_minibatches, (PPOPolicy, OneByOne))
    untrained = copy.deepcopy(learned(plain))
    for policy in (repeating, plain):
        rows = policy.training_rows(random_batch(0))
        rows[column][copy.deepcopy(policy.learn_rng).permutation(50)[35]] = value  # In the fourth minibatch.
        policy.training_rows = lambda _, rows=rows: rows
        with pytest.raises(error, match=r"not finite|out of bounds"):
            policy.learn(rows)
    assert (calls_from_python(repeating), repeating.optimizer.steps) == (1, 3)
    close(learned(repeating), learned(plain), atol=0, rtol=0)
    assert not same_tensors(learned(plain)["model"], untrained["model"])


def test_a_temperature_given_new_memory_is_heeded():
    policy = build("sac box")
    policy.temperature["log_alpha"].data = torch.tensor([-3.0])
    assert policy.learn(batch_for("box", 0))["alpha"] == pytest.approx(np.exp(-3))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_read_only_arrays_shared_moments_and_grad_work_as_on_autograd(algorithm):
    policies, obs = (build(algorithm), build(algorithm, {"fused": False})), np.ones((2, 5), np.float32)
    obs.flags.writeable = False
    for policy in policies:
        for step in range(2):
            policy.learn(batch_for(algorithm, step))
            getattr(policy, "actor_optimizer" if "optimizer" not in vars(policy) else "optimizer").mean.share_memory_()
    assert policies[0].fused
    close(*([each.grad for each in policy.model.parameters()] for policy in policies), atol=1e-4, rtol=1e-3)
    close(*map(learned, policies), atol=1e-4, rtol=1e-3)
    for given_obs in (obs, obs[0]) if algorithm in ("ppo box", "td3 box") else (obs,):
        close(*(policy.greedy(given_obs).action for policy in policies), atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_removing_the_package_changes_nothing_but_speed(tmp_path):
    for package in ("pipeline", "middleware"):
        shutil.copytree(ROOT / package, package, ignore=shutil.ignore_patterns("fused", "__pycache__"))
    script = (
        "import sys; sys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each)]\n"
        "from tests.support.helpers import trained; trained('dqn', {'policy.nstep': 1})\n"
        "assert 'numba' not in sys.modules\n"
        "print(trained('dqn')); assert 'pipeline.fused' not in sys.modules"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    close(
        load_policy(result.stdout.strip()).state_dict(), load_policy(trained("dqn")).state_dict(), atol=1e-4, rtol=1e-3
    )
