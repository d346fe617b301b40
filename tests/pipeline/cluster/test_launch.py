"""Resuming a launched run."""

from pathlib import Path

import pytest

from tests.support.helpers import metrics
from tests.support.launcher import InProcessLauncher, summary

launch = InProcessLauncher()

DERIVED = """
from pipeline import load_config

config = load_config("cartpole_ppo", {"eval.every": 0, "log.every": 1, "run_dir": "run", "max_env_step": 256})
"""


@pytest.mark.long
def test_a_resumed_recipe_keeps_its_cluster_settings_when_its_config_file_loads_another():
    Path("derived.py").write_text(DERIVED)
    launch("derived.py", "cluster.collectors=[{policy: {collect: {n_sample: 64}}}]", collectors=1)
    assert launch.rlpipe("resume", "run", "max_env_step=384").returncode == 0
    assert summary()["env_step"] == 384
    assert [line["env_step"] for line in metrics("run")] == [64, 128, 192, 256, 320, 384]
