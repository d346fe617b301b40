import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import ROOT, config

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


RECIPE = """
import hashlib, json
from middleware import recipes
from pipeline import Role, current_task, declare

def noting(cfg):
    getattr(recipes, cfg.custom.recipe.partition(":")[2])(cfg)
    policy = [each.policy for each in current_task().adopted if hasattr(each, "policy")][-1]

    @declare(role=Role.ALL)
    def note(ctx):
        yield
        weights = b"".join(each.numpy().tobytes() for each in policy.model.state_dict().values())
        first = None if getattr(ctx, "trajectories", None) is None else str(ctx.trajectories.obs[0])
        with open(f"node{current_task().router.node_id}.jsonl", "a") as file:
            print(json.dumps({"weights": hashlib.sha256(weights).hexdigest(), "first": first}), file=file)

    current_task().use(note)
"""


def with_recipe(algorithm, overrides):
    Path("noting.py").write_text(RECIPE)
    cfg = config(
        algorithm, {"recipe": "noting:noting", "custom.recipe": config(algorithm).recipe, "run_dir": "run"} | overrides
    )
    Path("mine.py").write_text(f"config = {json.loads(json.dumps(cfg))!r}")
    return "mine.py"
