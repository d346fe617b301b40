"""A resume names what has changed in the user's code, and compares no scores from before and after."""

import sys
from pathlib import Path

import pytest

from pipeline import ConfigError, evaluate
from pipeline.runs.checkpoints.numbered import newest_whole
from pipeline.training import resume_run, train
from tests.support.helpers import config

FILES = {
    "prices.py": "PRIZE = 10.0\nUNUSED = 1\n",
    "shop.py": """
import gymnasium as gym
import numpy as np
from torch import nn

import prices

def pay(scale):
    return prices.PRIZE * scale

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, scale=1):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), pay(self.scale), True, False, {}

class Network(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.body, self.head = nn.Linear(1, 4), nn.Linear(4, 3)

    def forward(self, obs):
        outputs = self.head(self.body(obs).tanh())
        return outputs[:, :2], outputs[:, 2]
""",
}


@pytest.fixture
def edit():
    """Train a run, and return a function that edits its code for the next import."""
    for name, text in FILES.items():
        Path(name).write_text(text)
    settings = {"env.id": "shop:Shop", "policy.model.network": "shop:Network", "run_dir": "run", "fused": False}
    settings |= {"max_env_step": 16, "policy.collect.n_sample": 16, "eval.every": 16, "eval.episodes": 1}
    train(config("ppo", settings))

    def edit(file, old, new):
        assert old in FILES[file]
        Path(file).write_text(FILES[file].replace(old, new) + "\n# Longer, so that no stale bytecode is taken.")
        del sys.modules["shop"], sys.modules["prices"]

    return edit


def best(folder="best"):
    return newest_whole(Path("run", folder)).components["evaluation"]["eval_value"]


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [("prices.py", "10.0", "2.0", "prices.py: PRIZE"), ("shop.py", "* scale", "* scale / 5", "shop.py: pay")],
)
def test_a_changed_reward_is_named_and_the_best_policy_starts_anew(edit, file, old, new, said, caplog):
    edit(file, old, new)
    assert (evaluate("run", episodes=1).mean_return, f"env.id ({said})" in caplog.text) == (2, True)
    caplog.clear()
    resume_run("run", ["max_env_step=32"])
    assert (f"env.id ({said})" in caplog.text, best(), best("best_until_step_16")) == (True, 2, 10)
    caplog.clear()
    resume_run("run", ["max_env_step=48"])
    assert "has changed" not in caplog.text


def test_an_override_of_the_env_starts_the_best_policy_anew(edit, caplog):
    resume_run("run", ["max_env_step=32", "env.kwargs.scale=0.5"])
    assert ("the change of env.kwargs.scale" in caplog.text, best(), best("best_until_step_16")) == (True, 5, 10)


@pytest.mark.parametrize(
    ("file", "old", "new"), [("prices.py", "= 1\n", "= 2\n"), ("shop.py", "def pay", "# Why.\ndef pay")]
)
def test_comments_and_unrelated_code_are_no_change(edit, file, old, new, caplog):
    edit(file, old, new)
    resume_run("run", ["max_env_step=32"])
    assert ("changed" in caplog.text, list(Path("run").glob("best_*"))) == (False, [])


def test_a_changed_forward_pass_is_named_and_leaves_the_best_policy(edit, caplog):
    edit("shop.py", "tanh", "relu")
    resume_run("run", ["max_env_step=32"])
    assert ("policy.model.network (shop.py: Network)" in caplog.text, list(Path("run").glob("best_*"))) == (True, [])


@pytest.mark.parametrize(
    ("old", "new", "said"), [("4", "5", "size mismatch for .*body"), ("head", "top", "Missing key")]
)
def test_changed_layers_are_refused_and_the_run_is_left_as_it_was(edit, old, new, said):
    edit("shop.py", old, new)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.json*")}
    with pytest.raises(ConfigError, match=rf"(?s)policy\.model\.network \(shop\.py: Network\).*{said}"):
        resume_run("run", ["max_env_step=32"])
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.json*")}
