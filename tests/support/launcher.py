import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import ROOT

PROBE = str(Path(__file__).with_name("probe_script.py"))


class Launcher:
    def __init__(self, *options, env=None):
        self.options, self.env = options, os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})

    def command(self, *arguments):
        return [sys.executable, "-m", "pipeline", *map(str, arguments)]

    def rlpipe(self, *arguments):
        return subprocess.run(self.command(*arguments), capture_output=True, text=True, env=self.env, timeout=300)

    def __call__(self, source, *arguments, collectors=2, code=0):
        result = self.rlpipe("launch", source, f"--collectors={collectors}", *self.options, *arguments)
        assert result.returncode == code, result.stderr
        return result


def notes(node, key):
    """What the probe wrote down there, of the kind that has this key."""
    records = map(json.loads, Path(f"node{node}.jsonl").read_text().splitlines())
    return [record for record in records if key in record]


def assert_episodes_are_unbroken(batches):
    """Each runs from t = 0 without a gap, in one lane."""
    newest = {}
    for batch in batches:
        for row, (obs, next_obs, episode) in enumerate(
            zip(batch["obs"], batch["next_obs"], batch["env_data_id"], strict=True)
        ):
            lane = sum(end < row for end in batch["end_idx"])
            assert (lane, obs[2]) == newest.get(episode, (lane, 0))
            assert next_obs[2] == obs[2] + 1
            newest[episode] = lane, next_obs[2]
