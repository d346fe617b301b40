import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces

from middleware import health_monitor, online_logger
from pipeline import Batch, ConfigError, declare
from pipeline.cli.main import main
from pipeline.datasets import save_dataset
from pipeline.policies import make_policy
from pipeline.runs.health_file import read_warnings
from pipeline.training import composed, resume_run, train
from tests.support.helpers import as_file, config, long_case, metrics, run, trained
from tests.support.launcher import InProcessLauncher
from tests.support.pretend_device import DEVICE, pretend_device
from tests.support.resumable import assert_resumes_exactly, crashed, outcome, resumable
from tests.support.sick_envs import scaling
from tests.support.tensor_envs import homing

EAGER = {"fused": False}
NOISE = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
FORCE = SimpleNamespace(action_space=spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf])))
C51 = {"policy": {"gamma": 0.99, "v_min": 0, "v_max": 100}}


def said(caplog):
    """The health warnings, as pairs of the check and the message."""
    found = [each for each in caplog.messages if each.startswith("Health warning (")]
    return [(each.partition("(")[2].partition(")")[0], each) for each in found]


def checks_of(run_dir):
    return [each.check for each in read_warnings(run_dir)]


def algorithm(stride=1000, **given):
    """A user's collector and learner in one. Each argument is a value, or a function of the iteration's number."""
    usual = dict(obs=NOISE, action=NOISE, reward=NOISE[:, 0], returns=lambda i: [i % 2], length=40, output=None)

    def step(ctx):
        now = {name: each(ctx.total_step) if callable(each) else each for name, each in (usual | given).items()}
        reward = np.broadcast_to(np.float32(now["reward"]), 40).copy()
        ctx.trajectories = Batch({"obs": now["obs"], "action": now["action"], "reward": reward})
        ctx.trajectory_end_idx = [19, 39]
        ctx.episode_returns, ctx.episode_lengths = now["returns"], [now["length"]] * len(now["returns"])
        ctx.env_step, ctx.env_episode = ctx.env_step + stride, ctx.env_episode + len(now["returns"])
        ctx.train_output = now["output"]

    return step


def falling(first, then, at=1):
    return lambda i: {"entropy": first if i < at else then}


def aiming_lower(steps):
    return {"policy": {"learn": {"target_entropy": dict(start=3, end=-4, steps=steps)}}}


def pinned(value):
    return np.column_stack([np.resize(np.float32(value), 40), NOISE[:, 0]])


SICK = {
    "large obs": ("obs_scale", "obs[1] has a root mean square of 1e+05", dict(obs=np.float32([[1, -1e5]] * 40))),
    "large part": ("obs_scale", "obs.cash has", dict(obs={"cash": np.full(40, 70_000), "x": NOISE})),
    "small obs": ("obs_scale", "above 2e-05", dict(obs=np.full((40, 1), 2e-5))),
    # The root of (3000² + 4000²) / 2.
    "large rewards": ("reward_scale", "square is 3.54e+03", dict(reward=np.resize([3000, -4000], 40))),
    "small rewards": ("reward_scale", "largest was 1e-06", dict(reward=1e-6, returns=lambda i: [1e-5 * i])),
    "kl": ("kl", "approx_kl is 7", dict(output=[{"approx_kl": torch.tensor(each)} for each in (0.0, 7.0, 9.0)])),
    "kl of a module": ("kl", "red/approx_kl is inf", dict(output={"red/approx_kl": math.inf})),
    "entropy": ("entropy", "from 0.69 to 0.001", dict(output=falling(0.69, 0.001))),
    "gaussian entropy": ("entropy", "from 2.8 to -4", dict(output=falling(2.8, -4), policy=FORCE)),
    "entropy ahead of its schedule": (
        "entropy",
        "from 2.8 to -4",
        dict(output=falling(2.8, -4), policy=FORCE, cfg=aiming_lower(steps=10**6)),
    ),
    # 2 / (1 - 0.99) = 200.
    "q": ("q_divergence", "exceeds 200", dict(reward=np.resize([0, -2], 40), output={"q_value": -2001})),
    "q with a diverged alpha": ("q_divergence", "1e+06", dict(output={"q_value": 1e6, "alpha": 1e5, "entropy": 1})),
    "v_max": ("q_range", "as much as 200. Raise policy.v_max", dict(reward=2, output={"q_value": 97}, cfg=C51)),
    "v_min": ("q_range", "as much as -100. Lower policy.v_min", dict(reward=-1, output={"q_value": 1}, cfg=C51)),
    "both bounds": ("stuck_actions", "100% of the way", dict(action=pinned([0, 4]), policy=FORCE)),
    "no reward": ("constant_reward", "every sampled reward was 0", dict(reward=0, returns=[0.0])),
    "same reward": ("constant_reward", "returned 20", dict(reward=0.5, returns=[20.0])),
    "goal never found": ("constant_reward", "returned -40", dict(reward=-1, returns=[-40.0], stride=4000)),
    "no end": ("endless_episodes", "env.max_episode_steps", dict(returns=[])),
    "no more ends": ("endless_episodes", "each env", dict(returns=lambda i: [1.0] * (i == 0), stride=4000)),
}
WELL = {
    "plain": dict(output={"entropy": 0.6, "approx_kl": 0.02, "q_value": 50}),
    "frames": dict(obs=np.full((40, 8, 8), 255, np.uint8)),
    "a one-hot number": dict(obs=np.full(40, 9000), policy=SimpleNamespace(observation_space=spaces.Discrete(9999))),
    "one outlying kl": dict(output=[{"approx_kl": each} for each in (0.0, 0.02, 900.0)]),
    "entropy falls late": dict(output=falling(0.69, 0.001, at=25)),
    "entropy falls as it is solved": dict(output=falling(0.69, 0.001, at=3), returns=lambda i: [float(i > 0)] * 5),
    "entropy falls as it is solved, and the lucky episodes ended first": dict(
        output=falling(0.69, 0.001, at=3), returns=lambda i: [-5.0] * 10 if i else [-3.0] * 5 + [-50.0, -20.0] * 5
    ),
    "entropy was low already": dict(output={"entropy": 0.001}),
    "entropy of SAC": dict(output=falling(1.3, -2), policy=FORCE),
    "entropy follows its schedule": dict(output=falling(2.8, -4), policy=FORCE, cfg=aiming_lower(steps=1000)),
    "a user's key named target_entropy": dict(cfg={"policy": {"learn": {"target_entropy": "auto"}}}),
    "q of rewards that the samples miss": dict(reward=0, returns=[-21.0], output={"q_value": -2}),
    "solved at v_max": dict(reward=1, returns=lambda i: [40.0 + i], output={"q_value": 99.9}, cfg=C51),
    "full force pays": dict(action=pinned(4), policy=FORCE, returns=lambda i: [float(i * i)]),
    "actions near the middle": dict(action=pinned([1, 3]), policy=FORCE),
    "paid for staying alive": dict(reward=1, returns=lambda i: [40.0 + i]),
    "goal not found yet": dict(reward=-1, returns=[-40.0]),
    "goal not found yet, with hindsight": dict(reward=0, returns=[0.0], cfg={"hindsight": {"goals": 4}}),
    "solved from the start": dict(reward=1, returns=[40.0], cfg={"init_from": "earlier"}),
    "a long time limit": dict(returns=[], cfg={"env": {"max_episode_steps": 10**6}}),
    "episodes have grown long": dict(returns=lambda i: [1.0] * (i == 0)),
    "ignored": dict(obs=NOISE * 1e5, cfg={"log": {"health_ignore": ["obs_scale"]}}),
}


def watched(cfg=None, policy=None, **given):
    return run(algorithm(**given), health_monitor(cfg, policy), steps=40)


@pytest.mark.parametrize(("check", "evidence", "given"), SICK.values(), ids=SICK)
def test_a_failure_of_a_users_algorithm_is_named_once_with_its_evidence(check, evidence, given, caplog):
    watched(**given)
    [(found, message)] = said(caplog)
    assert found == check
    assert evidence in message


@pytest.mark.parametrize("given", WELL.values(), ids=WELL)
def test_what_only_resembles_a_failure_raises_no_alarm(given, caplog):
    watched(**given)
    assert not caplog.records


def test_a_short_run_is_judged_when_it_ends(caplog):
    run(algorithm(reward=0, returns=[0.0]), health_monitor(), steps=3)
    assert [check for check, _ in said(caplog)] == ["constant_reward"]


def test_a_context_with_anything_in_it_does_no_harm(caplog):
    def odd(ctx):
        ctx.env_step += 1000
        ctx.env_episode += 1
        ctx.trajectories, ctx.train_data = (
            [[1, 2], Batch({"x": np.ones(3)}), Batch({"obs": np.ones((0, 2))})][ctx.total_step % 3],
            Batch({"obs": torch.ones(3, dtype=torch.bfloat16, requires_grad=True)}),
        )
        ctx.train_output = ["text", None, {"entropy": "high", 3: 4, "q_value": np.ones(5), "approx_kl": math.nan}]

    run(odd, health_monitor({}, object()), steps=6)
    assert not caplog.records


def test_its_place_in_the_list_does_not_matter():
    cfg = config("ppo")
    run(online_logger(cfg), health_monitor(cfg), algorithm(obs=np.float32([[3, 0], [-4, 0]] * 20) * 1000))
    assert metrics(cfg.run_dir)[0]["obs_scale"] == pytest.approx(1000 * math.sqrt(12.5))
    assert checks_of(cfg.run_dir) == ["obs_scale"]


def test_the_looks_grow_rare():
    looks = [ctx.env_step for ctx in run(algorithm(stride=50), health_monitor(), steps=2000) if ctx.metrics]
    assert looks[:3] == [50, 300, 550]
    assert 20 < len(looks) < 30


SAC = {"max_env_step": 450, "policy.model.hidden_sizes": [64, 64]}
HASTY = {"policy.learn.lr": 1, "policy.learn.epochs": 8, "max_env_step": 640}
BROKEN = [
    ("ppo", scaling(obs=1e5), {"obs_scale": "normalize_observations"}),
    ("ppo", scaling(reward=1e4), {"reward_scale": "normalize_rewards"}),
    ("ppo", HASTY | {"max_env_step": 128}, {"kl": "(it is 1)"}),
    # Here the return can't rise, by luck or otherwise.
    ("ppo", HASTY | {"env.id": "tests.support.toy_envs:Constant-v0"}, {"kl": "lr", "entropy": "entropy_weight"}),
    ("ippo", {"env.id": "tests.support.sick_envs:RichRelay", "max_env_step": 128}, {"reward_scale": "normalize"}),
    long_case("c51", scaling(reward=1e4) | {"max_env_step": 1500}, {"reward_scale": "norm", "q_range": "policy.v_max"}),
    long_case("sac", SAC | {"policy.learn.lr": 1}, {"q_divergence": "policy.learn.lr"}),
]


@pytest.mark.parametrize(("name", "overrides", "expected"), BROKEN)
def test_a_broken_run_says_why_and_keeps_that(name, overrides, expected, caplog):
    kept = read_warnings(trained(name, EAGER | overrides))
    assert [each.check for each in kept] == [check for check, _ in said(caplog)] == list(expected)
    assert all(expected[each.check] in each.message for each in kept)


def test_the_advice_ends_the_warnings(caplog):
    mended = {"policy.connectors": dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"])}
    run_dir = trained("ppo", EAGER | scaling(obs=1e5, reward=1e4) | mended)
    assert not caplog.records
    assert not (run_dir / "health.json").exists()
    assert metrics(run_dir)[-1]["obs_scale"] > 1e4


def test_a_part_that_the_normalisation_leaves_out_is_still_named(caplog):
    stages = {"policy.connectors.env_to_model": ["normalize_observations"]}  # It takes only the floats.
    space = spaces.Dict(cash=spaces.Box(0, 10**6, (), int), price=spaces.Box(-np.inf, np.inf, (2,)))
    policy = make_policy(config("ppo", EAGER | stages), space, spaces.Discrete(2))
    watched(policy=policy, obs={"cash": np.full(40, 70_000), "price": NOISE * 1e6})
    [(_, message)] = said(caplog)
    assert "obs.cash has" in message


def test_a_users_stage_may_scale_as_it_likes_and_is_not_called_by_the_monitor(caplog):
    calls = []

    def shrink(batch):
        calls.append(None)
        batch.obs = batch.obs / 1e5

    counts = []
    for is_on in (True, False):
        trained("ppo", EAGER | scaling(obs=1e5) | {"policy.connectors.env_to_model": [shrink], "log.health": is_on})
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1] > 0
    assert not said(caplog)


def test_offline_it_looks_at_the_batches(caplog):
    flags = np.zeros(40, bool)
    steps = dict(obs=NOISE * 1e5, action=np.sign(NOISE), reward=NOISE[:, 0], next_obs=NOISE, terminated=~flags)
    save_dataset("steps.npz", Batch(steps | {"truncated": flags}))
    assert checks_of(trained("bc", EAGER | {"env.id": None, "dataset": "steps.npz", "max_env_step": 3})) == [
        "obs_scale"
    ]


@pytest.mark.parametrize("name", ["ppo", long_case("dqn"), long_case("sac")])
def test_it_changes_no_bits(name):
    overrides = {"log.every": 100, "fused": name != "ppo"}
    with_it, without = (outcome(trained(name, overrides | {"log.health": each})) for each in (True, False))
    scales = [line.pop("obs_scale", None) for line in with_it[2]]
    assert any(scales)
    assert with_it == without


def test_a_resume_neither_repeats_a_warning_nor_changes_the_log(caplog):
    sick = EAGER | scaling(obs=1e5) | {"policy.collect.n_sample": 10, "max_env_step": 340, "eval.every": 0}
    sick |= {"policy.learn.epochs": 1, "checkpoint.every": 30, "checkpoint.keep": 1}
    # Looks span four iterations. The first warns at step 40, and is taken again; and a checkpoint cuts the second.
    resumed, unbroken = assert_resumes_exactly(lambda: resumable("ppo", sick), steps=(50, 310))
    assert len(said(caplog)) == 2
    assert read_warnings(resumed) == read_warnings(unbroken) != []
    assert sum("obs_scale" in line for line in metrics(resumed)) == 2


def test_a_resume_may_turn_it_on_and_survives_a_damaged_file(caplog):
    run_dir = crashed(resumable("ppo", EAGER | scaling(obs=1e5) | {"log.health": False, "max_env_step": 100}), 30)
    (run_dir / "health.json").write_text('{"format_version": 1, "warnings": [3')
    resume_run(run_dir, ["log.health=true"])
    assert "not restored" not in caplog.text.lower()
    assert checks_of(run_dir) == ["obs_scale"]
    assert json.loads((run_dir / "health.json").read_text())["format_version"] == 1


def test_the_command_ends_by_naming_the_warnings():
    file = as_file(config("ppo", EAGER | scaling(obs=1e5) | {"run_dir": "run", "max_env_step": 128}))
    result = CliRunner().invoke(main, ["train", file])
    assert result.exit_code == 0
    assert f"Health warnings: obs_scale. See {Path('run/health.json')}" in result.stderr


def test_a_misspelt_check_is_refused():
    with pytest.raises(ConfigError, match=r"log\.health_ignore.*obs_scale"):
        config("ppo", {"log.health_ignore": ["obs_scales"]})


@declare(reads=["trajectories"], writes=["trajectories"])
def late_bonus(ctx):
    ctx.trajectories.reward += 1


def test_an_edit_that_only_the_monitor_would_see_is_still_warned_of(caplog):
    train(config("ppo", EAGER | {"middleware": [dict(use=late_bonus, after="multistep_trainer")], "max_env_step": 128}))
    assert "no step after it reads that field" in caplog.text


@pytest.mark.long
def test_on_a_device_a_look_is_one_read():
    waits = []
    for is_on in (True, False):
        brief = {"policy.collect.n_sample": 16, "max_env_step": 96, "log.health": is_on, "policy.learn.epochs": 1}
        with pretend_device() as device, composed(cfg := config("ppo", homing(DEVICE, brief))) as task:
            task.run()
        waits.append(len(device.waits))
        assert ("obs_scale" in metrics(cfg.run_dir)[-1]) == is_on
    assert waits[0] == waits[1] + 1


@pytest.mark.long
@pytest.mark.parametrize(("name", "options"), [("ppo", ["--learners=2"]), ("dqn", ["cluster.replay=direct"])])
def test_a_launched_run_warns_once(name, options):
    file = as_file(config(name, EAGER | scaling(obs=1e5) | {"run_dir": "run"}))
    result = InProcessLauncher()(file, *options)
    assert result.stderr.count("Health warning (obs_scale)") == 1
    assert checks_of("run").count("obs_scale") == 1  # On such observations, DQN's Q values rightly raise an alarm too.
