"""`pipeline.Agent`, `train` and `evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import pipeline
from pipeline import Agent, ConfigError, UsageError, load_config, load_policy
from pipeline.cli.main import main
from tests.support.helpers import long_case, metrics, python, rlpipe_process, same_tensors
from tests.support.toy_envs import Counter

SMALL = {"policy.collect.n_sample": 32, "policy.model.hidden_sizes": [8], "eval.every": 0, "log.progress": False}
DECAY = SMALL | {"policy.learn.lr": {"start": 0.01, "end": 0}, "max_env_step": 128, "log.every": 1}
OWN_ENV = """
from tests.support.toy_envs import Counter
class Own(Counter):
    pass
"""


def weights(agent):
    return agent.policy.state_dict()


def stored(agent):
    return json.loads((agent.run_dir / "config.json").read_text())


def paying(reward):
    class Paying(Counter):
        def step(self, action):
            return super().step(action)[0], reward, True, False, {}

    Paying.__module__, Paying.__qualname__ = "__main__", "Paying"  # As in a cell that is edited, and run again.
    return Paying


@pytest.mark.parametrize("algorithm", ["ppo", long_case("dqn")])
def test_calls_that_alternate_between_agents_give_the_bits_of_one_run(algorithm, capsys):
    overrides = DECAY | {"policy.random_collect_size": 0, "policy.learn.batch_size": 16}
    split, other = Agent(algorithm, "CartPole-v1", overrides), Agent(algorithm, Counter, overrides)
    split.train(32)
    early = weights(split)
    other.train(32)
    assert (split.train(33)["env_step"], split.train()["env_step"], other.env_step) == (96, 128, 32)
    whole = pipeline.train(algorithm, overrides | {"env.id": "CartPole-v1"})
    assert same_tensors(weights(split), load_policy(whole["run_dir"]).state_dict())
    assert not same_tensors(weights(split), early)
    assert metrics(split.run_dir) == metrics(whole["run_dir"])
    assert capsys.readouterr().err == ""


def test_a_rate_that_would_be_zero_is_stretched_with_a_warning(caplog):
    agent = Agent("ppo", "CartPole-v1", DECAY | {"max_env_step": 32})
    agent.train(64)
    assert (stored(agent)["policy"]["learn"]["lr"]["steps"], caplog.text) == (64, "")
    before = weights(agent)
    agent.train(64)
    assert "policy.learn.lr would reach 0 at step 64, so the decay is stretched to step 128" in caplog.text
    assert not same_tensors(weights(agent), before)
    caplog.clear()
    agent.train(32, {"policy.learn.lr": 1e-4})
    assert (stored(agent)["policy"]["learn"]["lr"], caplog.text) == (1e-4, "")


def test_an_agent_keeps_its_env_when_the_class_is_defined_again():
    first, second = (Agent("ppo", paying(reward), SMALL) for reward in (1.0, 2.0))
    for agent in (first, second, first):
        agent.train(32)
    assert [line["episode_return"] for line in metrics(first.run_dir)] == [1, 1]
    assert [agent.evaluate(episodes=2).returns for agent in (first, second)] == [[1, 1], [2, 2]]
    assert Agent.load(first.run_dir, env=paying(3.0)).evaluate().mean_return == 3


def test_a_used_run_dir_is_refused_and_can_be_opened(monkeypatch):
    first, second = (Agent("ppo", Counter, SMALL | {"run_dir": "mine"}) for _ in range(2))
    first.train(32)
    for attempt in (lambda: second.train(32), lambda: Agent("ppo", Counter, ["run_dir=mine"]), lambda: Agent("mine")):
        with pytest.raises(UsageError, match=r"Agent\.load\('.*mine'\)"):
            attempt()
    reopened = Agent.load("mine")
    monkeypatch.chdir("mine")
    assert (reopened.train(32)["env_step"], first.env_step) == (64, 64)


@pytest.mark.parametrize("form", ["name", "path", "dict", "loaded"])
def test_every_form_of_config_is_taken(form):
    Path("own.py").write_text("from configs.cartpole_ppo import config")
    loaded = load_config("cartpole_ppo")
    given = {"name": "cartpole_ppo", "path": Path("own.py"), "dict": dict(loaded, run_dir=None), "loaded": loaded}[form]
    agent = Agent(given, Counter, [f"{key}={value}" for key, value in SMALL.items()])
    agent.train(32.0)
    assert stored(agent)["policy"]["learn"] == loaded.policy.learn
    assert agent.act(np.zeros((5, 3)), mask=[[0, 1]] * 5, sample=True).tolist() == [1] * 5
    assert loaded.env.id == "CartPole-v1"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Agent("ppo"), "Pass env=: an id"),
        (lambda: Agent("ppo", Counter()), "Pass the class"),
        (lambda: Agent("pop", Counter), "Did you mean 'ppo'"),
        (lambda: Agent("cartpole_pop"), "Did you mean 'cartpole_ppo'"),
        (lambda: Agent("ppo", Counter).act([0, 0, 0]), r"Call train\(steps\) first"),
        (lambda: Agent("ppo", Counter).evaluate(), r"Call train\(steps\) first"),
        (lambda: Agent("ppo", Counter).train(0), "steps: got 0"),
        (lambda: Agent("ppo", Counter).train("9"), "steps: got '9'"),
        (lambda: Agent("ppo", Counter).train(9, ["max_env_step=5"]), r"train\(steps\)"),
        (lambda: Agent.load("nowhere"), "not a run directory"),
        (lambda: pipeline.evaluate("cartpole_ppo"), "no run of cartpole_ppo"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()
    assert not Path("runs").exists()


def test_an_agent_trains_after_a_first_call_that_was_refused():
    agent = Agent("ppo", Counter, SMALL | {"policy.random_collect_size": 64})
    with pytest.raises(ConfigError, match="warm-up"):
        agent.train(32)
    assert agent.train(32, {"policy.random_collect_size": 0})["env_step"] == 32


def test_evaluation_ends_on_an_env_without_a_time_limit():
    agent = Agent("ppo", lambda: Counter(10**9), SMALL | {"eval.max_episode_steps": 5})
    agent.train(32)
    with pytest.warns(UserWarning, match="cut at 5 steps.*env.max_episode_steps"):
        assert len(agent.evaluate(episodes=1).returns) == 1


def test_evaluate_finds_the_run_and_scores_it_as_the_command_does():
    plain = {"env": {"id": "CartPole-v1"}, "policy": {"type": "ppo"}}
    brief = SMALL | {"max_env_step": 32}
    _, named, by_dict = (pipeline.train(each, brief) for each in ("cartpole_ppo", "cartpole_ppo", plain))
    found = [pipeline.evaluate(each, episodes=2) for each in (named, named["run_dir"], "cartpole_ppo", plain)]
    assert [str(each.run_dir) for each in found] == [named["run_dir"]] * 3 + [by_dict["run_dir"]]
    printed = CliRunner().invoke(main, ["eval", named["run_dir"], "--episodes", "2", "--json"]).stdout
    assert json.loads(printed) == {"mean_return": found[0].mean_return, "returns": found[0].returns}


@pytest.mark.long
def test_the_commands_open_a_scripts_run_whose_env_is_in_the_config_file():
    Path("own.py").write_text(OWN_ENV + "config = dict(env=dict(id=Own), policy=dict(type='ppo'))")
    Path("script.py").write_text(
        f"from pipeline import Agent\nprint('script ran')\n"
        f"Agent('own.py', overrides={SMALL | {'run_dir': 'run'}}).train(32)"
    )
    assert python("script.py").stdout == "script ran\n"
    resumed = rlpipe_process("resume", "run", "max_env_step=64")
    assert (resumed.returncode, "script ran" in resumed.stdout, Agent.load("run").env_step) == (0, False, 64)
    assert rlpipe_process("eval", "run").returncode == 0


@pytest.mark.long
def test_a_run_whose_env_was_in_a_script_acts_elsewhere_and_names_what_else_needs():
    Path("script.py").write_text(
        OWN_ENV + "import sys, pipeline\nassert 'torch' not in sys.modules\n"
        f"pipeline.Agent('ppo', Own, {SMALL | {'run_dir': 'run'}}).train(32)"
    )
    assert python("script.py").returncode == 0
    assert load_policy("run").act([0, 0, 0]) in (0, 1)
    assert CliRunner().invoke(main, ["export", "run", "--onnx", "run.onnx"]).exit_code == 0
    for command in ("eval", "resume"):
        result = CliRunner().invoke(main, [command, "run"])
        assert (result.exit_code, "Own was defined in a script or notebook" in result.output) == (2, True)
    assert Agent.load("run", env=Counter).train(32)["env_step"] == 64
