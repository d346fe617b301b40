"""Signals, kills, full disks, damage and bad numbers: none of them costs a run its last checkpoint."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import middleware as mw
from pipeline import ConfigError, TrainingError, UsageError, declare, load_policy, load_policy_state
from pipeline.envs import make_env_manager
from pipeline.replay import ReplayBuffer
from pipeline.runs.checkpoints.numbered import list_checkpoints
from pipeline.training import resume_run, train
from tests.support.helpers import ROOT, config, metrics, policy_for, python, run, same_tensors
from tests.support.processes import wait_until
from tests.support.resumable import crashed, outcome, resumable


def rlpipe(*arguments):
    return python("-m", "pipeline", *arguments)


def as_file(cfg):
    Path("mine.py").write_text(f"config = {json.loads(json.dumps(cfg))!r}")
    return "mine.py"


def test_case_18_sigterm_in_mid_episode_and_resume_in_a_new_process(monkeypatch):
    settings = {"policy.eps": dict(start=1, end=0, steps=2000), "max_env_step": 2000, "log.every": 4, "run_dir": "run"}
    cfg = config("dqn", settings | {"recipe": "tests.support.resumable:standard"})
    train(unbroken := config("dqn", settings | {"run_dir": "unbroken"}))
    monkeypatch.setenv("FAULT", "1000:SIGTERM,SIGTERM")
    stopped = rlpipe("train", as_file(cfg))
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (143, False)
    assert stopped.stderr.splitlines()[-1].split() == ["rlpipe", "resume", str(Path("run").resolve())]
    assert not Path("run/summary.json").exists()
    assert "episode_return" not in metrics("run")[-1]  # Step 1,000 ended no episode.
    monkeypatch.delenv("FAULT")
    resumed = rlpipe("resume", "run")
    assert (resumed.returncode, "at env step 1,000" in resumed.stderr) == (0, True)
    assert next(line["eps"] for line in metrics("run") if line["env_step"] > 1000) == 0.5
    assert outcome("run") == outcome(unbroken.run_dir)


@pytest.mark.parametrize(("signals", "saved_at"), [("SIGINT", [56]), ("SIGINT,SIGINT", [])])
def test_ctrl_c_saves_and_a_second_one_stops_at_once(signals, saved_at, monkeypatch):
    monkeypatch.setenv("FAULT", f"50:{signals}")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt) as stop:
        train(cfg := resumable("ppo", {"checkpoint.every": 0}))
    assert (isinstance(stop.value, SystemExit), stop.value.code) == (True, 130)
    assert [int(path.name.split("_")[-1]) for path in list_checkpoints(Path(cfg.run_dir, "checkpoints"))] == saved_at
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def started(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, "-m", "pipeline", *arguments], env=env, stderr=subprocess.PIPE, text=True)


def test_a_signal_to_every_process_of_a_job_saves_and_no_second_process_may_write():
    cfg = resumable("ppo", {"env.type": "parallel", "max_env_step": 10**9, "run_dir": "run", "eval.every": 0})
    with started("train", as_file(cfg), "checkpoint.every=0") as process:
        try:
            assert wait_until(lambda: Path("run/metrics.jsonl").exists() and metrics("run"), 60)
            with pytest.raises(ConfigError, match="another process is writing"):
                resume_run("run")
            workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            for pid in [*map(int, workers), process.pid]:
                os.kill(pid, signal.SIGTERM)
            assert (len(workers) > 0, process.wait(30)) == (True, 143)
        finally:
            process.kill()
    assert len(list_checkpoints(Path("run/checkpoints"))) == 1


def test_sigterm_does_not_wait_for_an_env_that_hangs():
    cfg = resumable("ppo", {"env.kwargs.hangs_at": 30, "env.type": "parallel", "eval.every": 0})
    with started("train", as_file(cfg)) as process:
        try:
            assert wait_until(Path("hanging").exists, 60)
            process.terminate()
            assert (process.wait(10), "An env hangs" in process.stderr.read()) == (143, True)
        finally:
            process.kill()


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


def test_resume_runs_the_script_that_started_the_run_with_its_config(monkeypatch):
    Path("script.py").write_text(SCRIPT)
    as_file(resumable("ppo"))
    monkeypatch.setenv("FAULT", "50:SIGINT")
    stopped = python("script.py", "run_dir=run", "seed=3")
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (130, False)
    Path("mine.py").unlink()
    monkeypatch.setenv("FAULT", "250:SIGKILL")
    assert rlpipe("resume", "run", "max_env_step=300").returncode == -signal.SIGKILL
    monkeypatch.delenv("FAULT")
    assert "the script's end" in rlpipe("resume", shutil.move("run", "moved")).stdout
    lr = dict(resumable("ppo").policy.learn.lr)
    train(unbroken := resumable("ppo", {"seed": 3, "policy.gamma": 0.495, "max_env_step": 300, "policy.learn.lr": lr}))
    assert outcome("moved") == outcome(unbroken.run_dir)


FAULTY_SAVE = """
import os, resource, signal, sys
from pipeline.cli.main import main

def at_the_third_checkpoint(event, arguments):
    if event == "open" and "000003_" in str(arguments[0]) and "state." in str(arguments[0]):
        {}

sys.addaudithook(at_the_third_checkpoint)
main(["train", "mine.py"])
"""


@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "The save after it was cut off"),
        # The kernel then fails the write part of the way, as it does on a full disk.
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))", 1, "Resuming from"),
    ],
)
def test_case_29_a_kill_or_a_full_disk_in_a_save(fault, code, said, capsys):
    as_file(resumable("dqn", {"run_dir": "run"}))
    result = python("-c", FAULTY_SAVE.format(fault))
    assert (result.returncode, "Traceback" in result.stderr) == (code, False)
    assert code < 0 or "Once there is room, go on with: rlpipe resume" in result.stderr
    train(unbroken := resumable("dqn"))
    resume_run("run")
    message = capsys.readouterr().err
    assert (said in message, "000002_step_28" in message) == (True, True)
    assert outcome("run") == outcome(unbroken.run_dir)
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize("name", ["policy.safetensors", "state.replay.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content.replace(b"98", b"97") + b" "])
def test_case_29_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, damage, caplog):
    train(unbroken := resumable("dqn"))
    run_dir = crashed(resumable("dqn"), 100)
    *_, before, newest = list_checkpoints(run_dir / "checkpoints")
    (newest / name).write_bytes(damage((newest / name).read_bytes()))
    resume_run(run_dir)
    assert (str(newest / name) in caplog.text, f"Using the checkpoint before it, {before.name}" in caplog.text) == (
        True,
        True,
    )
    assert outcome(run_dir) == outcome(unbroken.run_dir)


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_overwritten():
    run_dir = crashed(resumable("ppo", {"checkpoint.keep": 2}), 100)
    older, newest = list_checkpoints(run_dir / "checkpoints")
    (newest / "policy.safetensors").unlink()
    assert load_policy_state(run_dir)["env_step"] == 70
    (older / "manifest.json").write_text("")
    lines = metrics(run_dir)
    with pytest.raises(UsageError, match=r"No checkpoint in .* is whole"):
        resume_run(run_dir)
    (newest / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="Upgrade rlpipe"):
        resume_run(run_dir)
    assert metrics(run_dir) == lines


def test_the_best_checkpoint_holds_the_weights_that_were_evaluated():
    cfg, evaluated = resumable("ppo", {"eval.every": 1}), []
    policy = policy_for(cfg)

    @declare()
    def note(ctx):
        evaluated.append((ctx.eval_value, {name: each.clone() for name, each in policy.model.state_dict().items()}))

    evaluator = mw.interaction_evaluator(cfg, policy, make_env_manager(cfg, evaluation=True))
    learner = mw.gae_estimator(cfg, policy), mw.multistep_trainer(policy)
    collector = mw.StepCollector(cfg, policy, make_env_manager(cfg))
    last = run(collector, evaluator, note, *learner, mw.CkptSaver(policy, "run"), steps=9)[-1]
    score, weights = max(evaluated, key=lambda each: each[0])
    assert last.eval_value < score  # So the best is one that the same iteration's update moved on from.
    assert same_tensors(load_policy("run", best=True).state_dict(), weights)
    assert len(list_checkpoints(Path("run/best"))) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        *((algorithm, {"fused": fused}) for algorithm in ("ppo", "dqn") for fused in (True, False)),
        ("sac", {}),
        ("dqn", {"policy.model.network": "tests.support.networks:OwnQ"}),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_loss_that_is_not_finite_stops_the_run_before_any_harm(algorithm, overrides, bad):
    cfg = resumable(algorithm, overrides)
    policy = policy_for(cfg)

    @declare()
    def poison(ctx):
        if ctx.total_step == 3:
            ctx.train_data["value_target" if algorithm == "ppo" else "reward"][:] = bad

    if algorithm == "ppo":
        prepare = [mw.gae_estimator(cfg, policy)]
    else:
        prepare = [mw.data_pusher(cfg, buffer := ReplayBuffer.from_config(cfg)), mw.offpolicy_data_fetcher(cfg, buffer)]
    collector, saver = mw.StepCollector(cfg, policy, make_env_manager(cfg)), mw.CkptSaver(policy, "run")
    with pytest.raises(TrainingError, match="loss is not finite"):
        run(collector, *prepare, poison, mw.trainer(cfg, policy), saver, steps=5)
    assert same_tensors(policy.model.state_dict(), load_policy_state("run")["model"])


def test_weights_that_went_bad_elsewhere_are_not_saved():
    cfg = resumable("ppo")
    policy = policy_for(cfg)

    @declare()
    def spoil(ctx):
        ctx.env_step += 10
        if ctx.total_step == 2:
            next(policy.model.parameters()).data[0] = torch.nan

    with pytest.raises(TrainingError, match="is not finite, so it was not saved"):
        run(spoil, mw.CkptSaver(policy, "run", keep=1), steps=3)
    assert all(each.isfinite().all() for each in load_policy("run").state_dict().values())


def test_a_stock_policy_loads_without_its_env_its_recipe_or_pickle():
    train(cfg := resumable("sac", {"policy.connectors.env_to_model": ["normalize_observations"]}))
    stored = Path(cfg.run_dir, "config.json")
    stored.write_text(stored.read_text().replace("tests.", "gone.").replace('"cpu"', '"cuda"'))
    script = (
        "import sys, pipeline.trained.loading\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit('unpickled'))\n"
        f"print(pipeline.load_policy({cfg.run_dir!r}).value([0, 0, 0])); assert 'ray' not in sys.modules"
    )
    assert float(python("-c", script).stdout) == pytest.approx(load_policy(cfg.run_dir).value([0, 0, 0]))
