import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipeline.cli.main import main
from tests.support.helpers import python

OWN_PROJECT = """
import gymnasium as gym
from middleware import StepCollector, multistep_trainer, recipes, termination_checker
from pipeline import task
from tests.support.helpers import Scripted, counters
from tests.support.toy_envs import Counter

gym.register("Mine-v0", entry_point=Counter, kwargs=dict(length=7))

def with_a_greeting(cfg):
    task.use(lambda ctx: print(cfg.custom.greeting))
    recipes.on_policy(cfg)

def never_learning(cfg):
    task.use(lambda ctx: None).use(StepCollector(cfg, Scripted(), counters(3)))
    task.use(multistep_trainer(Scripted())).use(termination_checker(1))

def miswired(cfg):
    task.use(multistep_trainer(Scripted()))
"""


def rlpipe(*arguments):
    return CliRunner().invoke(main, arguments)


def test_help_and_list_import_no_torch():
    for argument, expected in [("--help", "train"), ("list", "cartpole_dqn")]:
        result = python("-X", "importtime", "-m", "pipeline", argument)
        assert expected in result.stdout
        assert "click" in result.stderr
        assert "torch" not in result.stderr


@pytest.mark.long
def test_train_and_eval_with_an_env_and_a_recipe_from_the_current_directory():
    Path("project.py").write_text(OWN_PROJECT)
    overrides = [
        "env.id=project:Mine-v0",
        "recipe=project:with_a_greeting",
        "custom.greeting=hello",
        "max_env_step=5e2",
    ]
    # -P keeps the current directory off the path, as it is for the installed command.
    result = python("-P", "-W", "error", "-m", "pipeline", "train", "cartpole_ppo", "run_dir=my run", *overrides)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("hello\nhello\nTrained for 512 env steps and 40 updates")
    assert result.stderr.startswith("512/500")
    assert len(result.stderr.splitlines()) == 1
    result = python("-P", "-W", "error", "-m", "pipeline", "eval", "my run", "--episodes", "3", "--json")
    assert (json.loads(result.stdout), result.stderr) == ({"mean_return": 7, "returns": [7, 7, 7]}, "")


def test_eval_is_seeded():
    rlpipe("train", "pendulum_sac", "run_dir=run", "max_env_step=102", "policy.learn.batch_size=8", "eval.every=0")
    first, again, other = (
        json.loads(rlpipe("eval", "run", "--episodes", "12", "--seed", seed, "--json").stdout)["returns"]
        for seed in "001"
    )
    assert first == again
    assert len(set(first + other)) == 24


def test_check_prints_the_pipeline_and_writes_nothing():
    result = rlpipe("check", "cartpole_dqn")
    assert result.exit_code == 0
    assert "3. data_pusher [learner]\n     reads:  trajectories or episodes\n     writes: ReplayBuffer" in result.stdout
    saver = result.stdout.partition("CkptSaver")[2].partition("online_logger")[0]
    assert "hooks:  on_start, before_run, on_iteration_end, on_finish, close\n" in saver
    assert "options: ends_last, leader_only\n" in saver
    assert "may read: after_update, updated_connectors" in result.stdout
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.learn.learnig_rate=1", "policy.learn.lr"),
        ("replay.size=5", "replay.size"),
        ("policy.gamma=1.5", "policy.gamma"),
        ("env.id=CartPol-v1", "'CartPole-v1'"),
        ("env.id=tests.support.toy_envs:Match-v7", "Match-v0"),
        ("recipe=middleware.recipes:on_polcy", "'on_policy'"),
        ("recipe=cli_project:miswired", "reads ctx.train_data"),
    ],
)
def test_bad_input_exits_with_2_before_anything_is_written(command, override, message):
    Path("cli_project.py").write_text(OWN_PROJECT.replace("gym.register(", "dict(id="))
    result = rlpipe(command, "cartpole_ppo", override)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not Path("runs").exists()


def test_bad_input_exits_with_2_and_a_failed_run_with_1():
    Path("cli_project.py").write_text(OWN_PROJECT.replace("gym.register(", "dict(id="))
    assert rlpipe("train", "cartpole_dqn", "env.id=Pendulum-v1").exit_code == 2
    assert rlpipe("eval", "nowhere").exit_code == 2
    result = rlpipe("train", "cartpole_ppo", "recipe=cli_project:never_learning")
    assert (result.exit_code, "never updated" in result.stderr) == (1, True)
    result = python("-m", "pipeline", "train", "cartpole_ppo", "env.id=tests.support.toy_envs:Broken-v0")
    assert (result.returncode, "on fire" in result.stderr, "toy_envs.py" in result.stderr) == (1, True, True)


@pytest.mark.long
def test_a_terminal_gets_a_bar_and_ctrl_c_exits_with_130():
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "pipeline", "train", "cartpole_ppo", "max_env_step=1e9"]
    env = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=terminal, env=env, preexec_fn=restore_sigint) as process:
        os.close(terminal)
        try:
            shown, deadline = b"", time.monotonic() + 120
            while b"steps/s" not in shown and time.monotonic() < deadline:
                shown += os.read(reader, 4096)
            process.send_signal(signal.SIGINT)
            while b"rlpipe resume" not in shown or b"\x1b[?25h" not in shown:
                shown += os.read(reader, 4096)
            assert process.wait(30) == 130
        finally:
            process.kill()
            os.close(reader)
    assert b"/1,000,000,000" in shown
    assert b"\x1b[?25h" in shown, "the cursor is shown again"
    assert b"Traceback" not in shown


@pytest.mark.long
def test_eval_finds_an_env_that_the_config_file_registered_from_a_module_beside_it():
    Path("my project").mkdir()
    Path("my project/cart.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Cart")
    Path("my project/mine.py").write_text(
        "import gymnasium\ngymnasium.register('Cart-v0', 'cart:Cart', max_episode_steps=3)\n"
        "config = dict(max_env_step=64, env=dict(id='Cart-v0'), policy=dict(type='a2c'), eval=dict(every=0))"
    )
    assert python("-m", "pipeline", "train", "my project/mine.py", "run_dir=run").returncode == 0
    assert json.loads(python("-m", "pipeline", "eval", "run", "--json").stdout)["mean_return"] == 3
