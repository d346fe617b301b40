"""For the commands that make files from runs: a way to call them, and envs and stages to try them on."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from click.testing import CliRunner
from gymnasium import spaces

from pipeline.cli.main import main
from pipeline.cli.outputs import COMMANDS
from tests.support.game_envs import Relay
from tests.support.networks import OwnQ
from tests.support.puzzle_envs import Legal


def rlpipe(*arguments):
    return CliRunner().invoke(type(main)(commands=COMMANDS), list(map(str, arguments)), catch_exceptions=False)


def refusal(*arguments):
    """The message of a command that exits with 2, and leaves the current folder as it was."""
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    result = rlpipe(*arguments)
    assert result.exit_code == 2, result.output
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before
    return result.output


class Camera(gym.Env):
    """A uint8 image, and a vector far from zero. Actions lie in [2, 4]."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8), vector=spaces.Box(900, 1100, (3,), np.float64)
    )
    action_space = spaces.Box(2, 4, (2,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0] - action[1]), True, False, {}


class Lamp(Legal):
    """Its frames are 21 x 15, and get brighter by 60 with each step."""

    def __init__(self, render_mode=None, fps=10, fails_at=None):
        super().__init__(length=3)
        self.render_mode, self.fails_at = render_mode, fails_at
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}

    def render(self):
        return None if self.t == self.fails_at else np.full((15, 21, 3), 60 * self.t, np.uint8)


class LitRelay(Relay):
    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.metadata = render_mode, {"render_fps": 5}

    def render(self):
        return np.full((8, 8), 50 * self.t, np.uint8)


class CountsRows(OwnQ):
    def forward(self, obs):
        return super().forward(obs.reshape(len(obs), -1))


def doubled(batch):
    batch.obs = 2 * batch.obs


def in_numpy(batch):
    batch.obs = torch.from_numpy(np.sin(batch.obs.numpy()))


def centred_on_the_batch(batch):
    batch.obs = batch.obs - batch.obs.mean(0)


for _env in (Camera, Lamp):
    if f"{_env.__name__}-v0" not in gym.registry:
        gym.register(
            f"{_env.__name__}-v0", entry_point=f"tests.support.outputs:{_env.__name__}", disable_env_checker=True
        )
