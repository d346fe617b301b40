import os
import subprocess
from pathlib import Path

from pipeline.cluster.backends.slurm import python_command
from tests.support.helpers import ROOT


def test_a_users_pipeline_py_does_not_hide_ours_from_a_job():
    Path("pipeline.py").write_text("raise SystemExit(3)")
    command, env = f"{python_command()} -m pipeline --version", os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run(command, shell=True, env=env, capture_output=True, text=True).stdout.startswith("rlpipe")
