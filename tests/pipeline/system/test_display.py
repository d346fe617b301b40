"""Output that has nowhere to go stops nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.runs.checkpoints.numbered import list_checkpoints
from tests.support.helpers import ROOT, as_file, metrics
from tests.support.processes import wait_until
from tests.support.resumable import resumable

ENV = os.environ | {"PYTHONPATH": str(ROOT)}
CHATTY = """
import logging, os, sys
from pipeline.system.display import tolerate_lost_output

logging.basicConfig()
with tolerate_lost_output():
    with open("own.txt", "w") as own:
        for _ in range(3):
            print("µ → " * 9000, flush=True)
            print("error", file=sys.stderr)
            logging.warning("warning")
        print("not flushed")
        own.write(str(own.fileno() > 2))
sys.exit(7)
"""


@pytest.mark.parametrize("redirection", ["2>&1 | true", ">/dev/full 2>&1", ">&- 2>&-"])
def test_writes_that_fail_are_dropped_and_the_exit_code_stays(redirection):
    Path("chatty.py").write_text(CHATTY, encoding="utf-8")
    command = f"set -o pipefail; '{sys.executable}' chatty.py {redirection}"
    assert subprocess.run(["bash", "-c", command], env=ENV).returncode == 7
    assert Path("own.txt").read_text() == "True"


def test_text_that_the_console_lacks_is_escaped():
    Path("chatty.py").write_text(CHATTY, encoding="utf-8")
    done = subprocess.run([sys.executable, "chatty.py"], env=ENV | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert (done.returncode, done.stdout[:12]) == (7, rb"\xb5 \u2192 ")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_run_whose_reader_has_gone_trains_on_and_saves_at_a_signal(number):
    endless = {"max_env_step": 10**9, "run_dir": "run", "eval.every": 0, "checkpoint.every": 0, "fused": False}
    file = as_file(resumable("ppo", endless | {"log.progress": True}))
    with open(file, "a") as config:
        config.write("\nfrom tests.support.resumable import current_task, standard\n")
        config.write("def talk(cfg): standard(cfg); current_task().use(lambda ctx: print(ctx.env_step, flush=True))\n")
        config.write("config['recipe'] = talk")
    command = [sys.executable, "-m", "pipeline", "train", file]
    with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            process.stdout.readline()
            process.stdout.close()
            assert wait_until(lambda: Path("run/metrics.jsonl").exists() and len(metrics("run")) > 20, 60)
            process.send_signal(number)
            assert process.wait(30) == 128 + number
        finally:
            process.kill()
    assert len(list_checkpoints(Path("run/checkpoints"))) == 1
