"""Kills, full disks and damaged files never cost a run its last whole checkpoint."""

import signal
from pathlib import Path

import pytest

from pipeline import UsageError, load_policy_state
from pipeline.runs.checkpoints.numbered import list_checkpoints
from pipeline.training import resume_run, train
from tests.support.helpers import as_file, long_case, metrics, python
from tests.support.resumable import crashed, outcome, resumable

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
        long_case("resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))", 1, "Resuming from"),
    ],
)
@pytest.mark.long
def test_a_kill_or_a_full_disk_in_a_save_loses_no_earlier_checkpoint(fault, code, said, capsys):
    as_file(resumable("dqn", {"run_dir": "run"}))
    result = python("-c", FAULTY_SAVE.format(fault))
    assert (result.returncode, "Traceback" in result.stderr) == (code, False)
    assert code < 0 or "Once that is mended, go on with: rlpipe resume" in result.stderr
    train(unbroken := resumable("dqn"))
    resume_run("run")
    message = capsys.readouterr().err
    assert (said in message, "000002_step_28" in message) == (True, True)
    assert outcome("run") == outcome(unbroken.run_dir)
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize("name", ["policy.safetensors", long_case("state.replay.safetensors"), "manifest.json"])
@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content.replace(b"98", b"97") + b" "])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, damage, caplog):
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
