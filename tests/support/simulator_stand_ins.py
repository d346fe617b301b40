"""Small stand-ins for the packages of Isaac Lab, ManiSkill and mjlab, with the interfaces that their sources show.

All have one task. An env counts its steps, adds up its actions, pays 1 a step, and fails when that sum exceeds 5. Its
time limit is 4 steps. Like the real ones, they return buffers that they go on to change.
"""

import math
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

TASK = "Counting-v0"


class Counting(gym.Env):
    def __init__(self, num_envs, device):
        self.num_envs, self.device, self.seeds = num_envs, device, []
        self.state, self.extras = torch.zeros(num_envs, 2, device=device), {"log": {"Episode_Reward/alive": 0.0}}
        self.single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))
        self.single_action_space = self.action_space = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = self.single_observation_space

    def simulate(self, action, limit):
        assert (action.shape, action.device) == ((self.num_envs, 1), self.state.device)
        self.state += torch.cat([torch.ones_like(action), action], dim=1)
        return torch.ones(self.num_envs, device=self.device), self.state[:, 1] > 5, self.state[:, 0] >= limit

    def clear(self, seed, env_ids):
        self.seeds += [] if seed is None else [seed]
        self.state[slice(None) if env_ids is None else env_ids] *= 0


class ManagerBased(Counting):
    step_dt = 0.02

    @property
    def max_episode_length(self):
        return math.ceil(self.cfg.episode_length_s / self.step_dt)


def _cfg(**more):
    return SimpleNamespace(scene=SimpleNamespace(num_envs=1), episode_length_s=0.08, is_finite_horizon=False, **more)


class IsaacEnv(ManagerBased):
    exists = False

    def __init__(self, cfg):
        if IsaacEnv.exists:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        assert sys.modules["isaaclab.app"].launches == 1
        super().__init__(cfg.scene.num_envs, cfg.sim.device)
        IsaacEnv.exists, self.cfg = True, cfg

    def reset(self, seed=None, options=None):
        self.clear(seed, None)
        return {"policy": self.state}, self.extras

    def step(self, action):
        reward, terminated, time_outs = self.simulate(action, self.max_episode_length)
        if len(env_ids := (terminated | time_outs).nonzero()[:, 0]):
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = {"policy": self.state.clone()}
            self.clear(None, env_ids)
        return {"policy": self.state}, reward, terminated, time_outs, self.extras

    def close(self):
        IsaacEnv.exists = False


class ManiSkillEnv(Counting):
    def __init__(self, num_envs, sim_backend, obs_mode="state"):
        super().__init__(num_envs, sim_backend.removeprefix("physx_"))
        self.single_observation_space["extra"] = spaces.Dict()

    def reset(self, seed=None, options=None):
        self.clear(seed, (options or {}).get("env_idx"))
        return {"policy": self.state, "extra": {}}, {"reconfigure": False}

    def step(self, action):
        reward, failed, truncated = self.simulate(action, 4)
        return {"policy": self.state, "extra": {}}, reward, failed, truncated, {"fail": failed}

    def render_rgb_array(self):
        return torch.zeros(self.num_envs, 8, 8, 3, dtype=torch.uint8, device=self.device)


@dataclass
class MjlabBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf


@dataclass
class MjlabDict:
    spaces: dict = field(default_factory=dict)


class MjlabEnv(ManagerBased):
    def __init__(self, cfg, device):
        super().__init__(cfg.scene.num_envs, device)
        self.cfg, self.pending = cfg, torch.zeros(self.num_envs, dtype=torch.bool, device=device)
        self.single_observation_space, self.single_action_space = MjlabDict({"policy": MjlabBox((2,))}), MjlabBox((1,))

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.clear(seed, env_ids)
        self.pending &= self.state[:, 0] > 0
        return {"policy": self.state}, self.extras

    def step(self, action):
        assert not self.cfg.auto_reset
        assert not self.pending.any()
        reward, terminated, time_outs = self.simulate(action, self.max_episode_length)
        self.pending = terminated | time_outs
        return {"policy": self.state}, reward, terminated, time_outs, self.extras


def install(name, monkeypatch):
    """Put one simulator's modules in place. `isaac2` has no final observations, and must be launched first."""

    def module(path, **members):
        monkeypatch.setitem(sys.modules, path, made := ModuleType(path))
        vars(made).update(members)
        parent, _, child = path.rpartition(".")
        if parent:
            setattr(sys.modules.get(parent) or module(parent), child, made)
        return made

    def register(entry_point, **options):
        spec = gym.envs.registration.EnvSpec(TASK, entry_point, disable_env_checker=True, **options)
        monkeypatch.setitem(gym.registry, TASK, spec)

    def parse_env_cfg(task, device, num_envs):
        assert name == "isaac3" or app.launches
        cfg = _cfg(sim=SimpleNamespace(device=device), **{"compute_final_obs": False} if name == "isaac3" else {})
        cfg.scene.num_envs = num_envs
        return cfg

    def launch(*cfg_and_options, **options):
        app.launches += 1
        return SimpleNamespace(app=SimpleNamespace(close=lambda: None))

    @contextmanager
    def launch_simulation(cfg, launcher_args):
        yield launch()

    if name == "mjlab":
        module("mjlab.envs", ManagerBasedRlEnv=MjlabEnv)
        module("mjlab.tasks.registry", list_tasks=lambda: [TASK], load_env_cfg=lambda task: _cfg(auto_reset=True))
    elif name == "maniskill":
        module("mani_skill.envs")
        register(ManiSkillEnv)
        gym.registry[TASK].max_episode_steps = 4
        monkeypatch.setattr(gym.wrappers.TimeLimit, "step", lambda self, action: self.env.step(action))  # As it does.
    else:
        launcher = {"AppLauncher": launch} if name == "isaac2" else {"launch_simulation": launch_simulation}
        app = module("isaaclab.app", launches=0, **launcher)
        module("isaaclab_tasks.utils", parse_env_cfg=parse_env_cfg)
        register(IsaacEnv)
        monkeypatch.setattr("pipeline.envs.IsaacLab._app", None)
        monkeypatch.setattr(IsaacEnv, "exists", False)
