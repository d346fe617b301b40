"""`rlpipe resume` for a run that a script started."""

import shutil
import signal
from pathlib import Path

import pytest

from pipeline.training import train
from tests.support.helpers import as_file, python, rlpipe_process
from tests.support.resumable import outcome, resumable

SCRIPT = """
import shutil, sys
import middleware as mw
from middleware.recipes import bookkeeping
from pipeline import OnlineRLContext, load_config, task
from pipeline.envs import make_env_manager
from pipeline.policies import PPOPolicy
from tests.support.resumable import fault

cfg = load_config("mine.py", sys.argv[1:])
cfg.policy.gamma *= 0.5
load_config("cartpole_dqn")
shutil.rmtree(cfg.run_dir, ignore_errors=True)
env = make_env_manager(cfg)
policy = PPOPolicy(cfg, env.observation_space, env.action_space)
with task.start(ctx=OnlineRLContext()):
    task.use(mw.StepCollector(cfg, policy, env, cfg.policy.random_collect_size))
    task.use(mw.gae_estimator(cfg, policy)).use(mw.multistep_trainer(policy))
    bookkeeping(cfg, policy)
    task.use(fault).run()
print("the script's end")
"""


@pytest.mark.long
def test_resume_runs_the_script_that_started_the_run_with_its_config(monkeypatch):
    Path("script.py").write_text(SCRIPT)
    as_file(resumable("ppo"))
    monkeypatch.setenv("FAULT", "50:SIGINT")
    stopped = python("script.py", "run_dir=run", "seed=3")
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (130, False)
    Path("mine.py").unlink()
    monkeypatch.setenv("FAULT", "250:SIGKILL")
    assert rlpipe_process("resume", "run", "max_env_step=300").returncode == -signal.SIGKILL
    monkeypatch.delenv("FAULT")
    assert "the script's end" in rlpipe_process("resume", shutil.move("run", "moved")).stdout
    lr = dict(resumable("ppo").policy.learn.lr)
    train(unbroken := resumable("ppo", {"seed": 3, "policy.gamma": 0.495, "max_env_step": 300, "policy.learn.lr": lr}))
    assert outcome("moved") == outcome(unbroken.run_dir)
