"""One task for `env.type=batched`, on arrays or on tensors."""

import numpy as np
import torch
from gymnasium import spaces

from pipeline.envs import BatchedEnv


class Homing(BatchedEnv):
    """Steer a point to 0 against a wind that only the part `wind` shows. It pays 1 - |place|, and ends beyond 1.

    Without a device it works on arrays, with the same arithmetic. It changes what it has returned in place.
    """

    observation_space = spaces.Dict(
        place=spaces.Box(-3, 3, (1,)), wind=spaces.Box(-1, 1, (1,)), side=spaces.Discrete(2)
    )
    max_episode_steps = 6

    def __init__(self, num_envs, device=None, actions="box", pay=1.0):
        super().__init__(num_envs, device)
        self.library, self.pay = np if device is None else torch, pay
        box, choice = spaces.Box(-2, 2, (1,)), spaces.Discrete(3, start=-1)
        self.action_space = {"box": box, "discrete": choice, "mixed": spaces.Dict(push=box, gear=choice)}[actions]
        self.place, self.wind = self.drawn() * 0, self.drawn() * 0

    def drawn(self):
        numbers = self.random.uniform(-1, 1, 1)
        return numbers.astype(np.float32) if self.device is None else numbers

    def observe(self):
        return {"place": self.place, "wind": self.wind, "side": self.place[:, 0] > 0}

    def reset(self, mask):
        self.place[:] = self.library.where(mask[:, None], self.drawn(), self.place)
        self.wind = self.library.where(mask[:, None], self.drawn() / 8, self.wind)
        return self.observe()

    def step(self, action):
        if isinstance(action, dict):
            action = action["push"] * (action["gear"][:, None] > -1)
        self.place += self.library.asarray(action, dtype=self.library.float32).reshape(-1, 1) / 2 + self.wind
        distance = abs(self.place[:, 0])
        return self.observe(), self.pay * (1 - distance), distance > 1


class GoalHoming(Homing):
    observation_space = spaces.Dict(
        dict.fromkeys(["observation", "achieved_goal", "desired_goal"], spaces.Box(-3, 3, (1,)))
    )

    def observe(self):
        return {"observation": self.wind, "achieved_goal": self.place, "desired_goal": self.place * 0}

    def compute_reward(self, achieved, desired, info):
        assert type(achieved) is type(self.place)
        return 1 - abs(achieved - desired)[..., 0]


class SoleHoming(Homing):
    allows_one_instance = True
    alive = 0

    def __init__(self, num_envs, device=None, saves=True):
        if SoleHoming.alive:
            raise RuntimeError("Simulation context already exists.")
        super().__init__(num_envs, device)
        SoleHoming.alive, self.saves = 1, saves

    def state_dict(self):
        return super().state_dict() if self.saves else {}

    def close(self):
        SoleHoming.alive = 0


def homing(device, overrides=None, **kwargs):
    """The overrides that put `Homing` and the policy on this device; with None, on arrays and the CPU."""
    env = {"env.type": "batched", "env.id": "tests.support.tensor_envs:Homing", "env.num_envs": 4, "fused": False}
    return env | {"env.kwargs": kwargs, "env.device": device, "device": device or "cpu"} | (overrides or {})
