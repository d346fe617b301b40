"""An env whose spaces are of any size, and a process that tries commands under a cap on its memory."""

import json
import resource
import sys

import gymnasium as gym
import numpy as np
import psutil
from click.testing import CliRunner


class Huge(gym.Env):
    def __init__(self, states=2, actions=2, side=0):
        image = gym.spaces.Box(0, 255, (3, side, side), np.uint8) if side else None
        self.observation_space, self.action_space = image or gym.spaces.Discrete(states), gym.spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def run_capped(commands, spare=2_000_000_000):
    """Print each command's exit code and output, and how far the process's peak memory has grown by then."""
    import pipeline.policies  # noqa: F401
    from pipeline.cli.main import main

    cap, peak = psutil.Process().memory_info().vms + spare, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for command in commands:
        result = CliRunner().invoke(main, command)
        grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak)
        print(json.dumps([result.exit_code, result.output or repr(result.exception), grown]), flush=True)


if __name__ == "__main__":
    run_capped(json.loads(sys.argv[1]))
