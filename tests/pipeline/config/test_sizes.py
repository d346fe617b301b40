"""Sizes that can't run are refused before they are allocated, with the key and the limit."""

import json
import sys
from functools import reduce
from pathlib import Path

import pytest

from pipeline import ConfigError, load_config
from tests.support.helpers import python

HUGE = "env.id=tests.support.huge_envs:Huge"
STACK = "policy.connectors.env_to_model=[{type: frame_stack, frames: 1000000000}]"
# A command's arguments, and the key that its error names.
TOO_LARGE = [
    (["cartpole_ppo", "env.num_envs=1e7"], "env.num_envs"),
    (["cartpole_ppo", "env.num_envs=1e6", "env.type=async"], "env.num_envs"),
    (["cartpole_ppo", "eval.num_envs=1e7", "eval.episodes=1e7"], "eval.num_envs"),
    (["cartpole_ppo", "policy.collect.n_sample=1e12"], "policy.collect.n_sample"),
    (["cartpole_ppo", "policy.collect.unroll_len=1e9"], "policy.collect.unroll_len"),
    (["cartpole_ppo", "policy.model.hidden_sizes=[1000000,1000000]"], "policy.model.hidden_sizes"),
    (["cartpole_ppo", "policy.model.hidden_sizes=[15000,15000]"], "policy.model.hidden_sizes"),
    (["cartpole_ppo", "policy.model.recurrent=gru", "policy.model.memory_size=1e6"], "policy.model.memory_size"),
    (["cartpole_ppo", "policy.model.recurrent=gru", "policy.model.max_seq_len=1e9"], "policy.model.max_seq_len"),
    (["cartpole_ppo", STACK], "frames=1,000,000,000"),
    (["cartpole_ppo", HUGE, "env.kwargs.states=1000000000"], "1,000,000,000 numbers"),
    (["cartpole_ppo", HUGE, "env.kwargs.actions=1000000000"], "actions 1,000,000,000"),
    (["cartpole_ppo", HUGE, "env.kwargs.side=2000"], "policy.model"),
    (["cartpole_dqn", HUGE, "env.kwargs.actions=1000000000"], "actions 1,000,000,000"),
    (["cartpole_dqn", "policy.nstep=1e9"], "policy.nstep"),
    (["cartpole_dqn", "replay.size=1e9"], "replay.size"),
    (["cartpole_dqn", "replay.size=1e9", "policy.nstep=1"], "replay.size"),
    (["cartpole_dqn", "replay.size=1e12", "replay.sampler=prioritized"], "replay.size"),
    (["cartpole_dqn", "replay.size=1e7", "policy.learn.batch_size=1e7"], "policy.learn.batch_size"),
    (["cartpole_dqn", "policy.random_collect_size=1e11", "max_env_step=1e12"], "policy.random_collect_size"),
    (["cartpole_dqn", "policy.model.recurrent=lstm", "policy.model.burn_in=1e9"], "policy.model.burn_in"),
    (
        ["cartpole_dqn", "policy.nstep=1", "replay.unit={type: sequence, length: 2, dilation: 1000000000}"],
        "replay.unit",
    ),
    (["cartpole_dqn", "policy.type=c51", "policy.atoms=1e9"], "policy.atoms"),
    (["cartpole_dqn", "policy.type=qrdqn", "policy.atoms=20000"], "policy.atoms"),
    (["pendulum_sac", "policy.model.critics=1e9"], "policy.model.critics"),
    (["pendulum_cql", "policy.learn.penalty_samples=1e9"], "policy.learn.penalty_samples"),
    (["pendulum_bc", "policy.learn.batch_size=1e10"], "policy.learn.batch_size"),
]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_cap_on_memory_train_and_check_refuse_what_would_not_fit_and_accept_the_rest():
    fitting = [
        ["check", "cartpole_dqn", "fused=false", "policy.model.hidden_sizes=[2000,2000]", "policy.nstep=1000"],
        ["check", "cartpole_dqn", "fused=false", "replay.size=1e7"],
        ["check", "cartpole_ppo", "fused=false", "policy.learn.batch_size=1e12", "eval.num_envs=1e7"],
    ]
    refused = [([command, *arguments], key) for arguments, key in TOO_LARGE for command in ("check", "train")]
    child = python("-m", "tests.support.huge_envs", json.dumps([command for command, _ in refused] + fitting))
    results = [json.loads(line) for line in child.stdout.splitlines()]
    assert len(results) == len(refused) + len(fitting), child.stderr
    for (command, key), (code, output, grown) in zip(refused, results, strict=False):
        assert (code, key in output, grown < 1e9) == (2, True, True), (command, output, grown)
        assert any(word in output for word in ("limit", "available", "can't be had", "at most")), output
    assert [code for code, _, _ in results[len(refused) :]] == [0] * len(fitting), results[len(refused) :]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.num_envs=1e7", "env.num_envs: got 10,000,000, but the limit is 1,048,576"),
        ("policy.model.hidden_sizes=[1e18]", "hidden_sizes: got a width of 1,000,000,000,000,000,000, but the limit"),
        ("custom" + ".a" * 2000 + "=1", r"custom.a.a.a.a...: it is nested more than 100 levels"),
        ("custom.a=" + "[" * 2000 + "]" * 2000, "custom.a: it is nested more than 100 levels"),
    ],
    ids=["envs", "width", "key", "value"],
)
def test_a_stated_limit_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config("cartpole_ppo", [override])


def test_a_config_that_could_not_be_walked_through_is_refused():
    base, loop = {"env": {"id": "CartPole-v1"}, "policy": {"type": "ppo"}}, {}
    loop["again"] = loop
    deep = reduce(lambda inner, _: {"a": inner}, range(2000), 1)
    doubled = reduce(lambda inner, _: [inner, inner], range(60), 1)
    for value, message in ((loop, "contains itself"), (deep, "100 levels"), (doubled, "10,000,000 values")):
        with pytest.raises(ConfigError, match=f"custom.x.*{message}"):
            load_config(base | {"custom": {"x": value}})
        with pytest.raises(ConfigError, match=f"custom.x.*{message}"):
            load_config(base, {"custom.x": value})
    Path("mine.py").write_text(f"config = {base!r}\nconfig['custom'] = config")
    with pytest.raises(ConfigError, match="custom: it contains itself"):
        load_config("mine.py")
