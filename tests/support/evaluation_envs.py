"""Envs and wrappers that evaluation could see otherwise than training does."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import RunningMeanStd

HERE = "tests.support.evaluation_envs"


class Levels(gym.Env):
    """Shows `offset` + a level of 0 to 3 at each of 20 steps, and pays `pay` for naming the level."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, offset=100, pay=1.0, render_mode=None):
        self.observation_space, self.action_space = spaces.Box(-1e4, 1e4, (1,), np.float64), spaces.Discrete(4)
        self.offset, self.pay, self.render_mode = offset, pay, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.t = self.pay * (action == self.level), self.t + 1
        return self.observe(), float(reward), self.t == 20, False, {}

    def observe(self):
        self.level = int(self.np_random.integers(4))
        return np.array([self.offset + self.level], np.float64)

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def normalized_and_clipped(**kwargs):
    """A factory with CleanRL's wrappers."""
    env = gym.wrappers.NormalizeObservation(Levels(**kwargs))
    env = gym.wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), env.observation_space)
    return gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(env), -0.5, 0.5)


class Centered(gym.ObservationWrapper):
    """Keeps a `RunningMeanStd`, and has no switch for it."""

    def __init__(self, env):
        super().__init__(env)
        self.moments = RunningMeanStd(epsilon=1e-9, shape=(1,))

    def observation(self, obs):
        self.moments.update(obs[None])
        return obs - self.moments.mean


class AboveLowest(gym.ObservationWrapper):
    """Keeps a statistic of its own, and joins in by a state dict and the switch."""

    def __init__(self, env):
        super().__init__(env)
        self.lowest, self.update_running_mean = np.inf, True

    def observation(self, obs):
        if self.update_running_mean:
            self.lowest = min(self.lowest, obs.item())
        return obs - self.lowest - 1.5

    def state_dict(self):
        return {"lowest": self.lowest}

    def load_state_dict(self, state):
        self.lowest = state["lowest"]


class ReadsItsEnv(gym.Wrapper):
    """Reads and writes attributes of the env right beneath it."""

    def step(self, action):
        self.env.pay = 2.0
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.env.offset, *rest


class Endless(gym.Env):
    """Observes a random walk, pays 1 a step, and ends after `length` steps if that is given."""

    def __init__(self, length=None, width=1):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space, self.length = spaces.Box(-1, 1, (width,), np.float32), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.t = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.position, self.t = self.position + float(action[0]) + self.np_random.normal(), self.t + 1
        return np.array([self.position], np.float32), 1.0, self.t == self.length, False, {}


class SavesItself(Endless):
    def state_dict(self):
        return {"position": self.position, "t": self.t}

    def load_state_dict(self, state):
        self.position, self.t = state["position"], state["t"]


class SaysItSavesItself(SavesItself):
    saves_whole_state = True


class SavesTooLittle(SavesItself):
    def load_state_dict(self, state):
        self.t = state["t"]


class EndlessVector(gym.vector.VectorEnv):
    """Pays 1 a step. Env i ends after `lengths[i]` steps, or never. Only action t % 3 is legal if it is `masked`."""

    def __init__(self, num_envs, lengths=(), masked=False):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.lengths = np.array([*lengths, *[-1] * (num_envs - len(lengths))])
        if masked:
            self.action_masks = lambda: self.t[:, None] % 3 == np.arange(3)

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(self.num_envs, int)
        return self.t[:, None].astype(np.float32), {}

    def step(self, actions):
        is_resetting = self.t == self.lengths
        self.t = np.where(is_resetting, 0, self.t + 1)
        obs, ended = self.t[:, None].astype(np.float32), self.t == self.lengths
        return obs, 1.0 - is_resetting, ended, np.zeros_like(ended), {}


class Strict(gym.Env):
    """Has `action_masks()` as for sb3-contrib, in an array that it reuses, and raises on an illegal action."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, sizes=None, render_mode=None):
        self.observation_space, self.sizes, self.render_mode = spaces.Box(0, 9, (1,)), sizes or [4], render_mode
        self.action_space = spaces.MultiDiscrete(sizes) if sizes else spaces.Discrete(4)
        self.mask = np.zeros(sum(self.sizes), bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert np.ravel(action).tolist() == self.legal, "an illegal action"
        self.t += 1
        return self.observe(), 1.0, self.t == 5, False, {}

    def observe(self):
        self.legal = [int(self.np_random.integers(size)) for size in self.sizes]
        return np.array([self.t], np.float32)

    def action_masks(self):
        assert self.t < 5, "the game is over"
        self.mask[:] = np.concatenate([np.arange(n) == each for n, each in zip(self.sizes, self.legal, strict=True)])
        return self.mask

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class OneAtATime(Levels):
    """Refuses to be built while another is open in its process."""

    is_open, built = False, 0

    def __init__(self):
        if OneAtATime.is_open:
            raise RuntimeError("the simulator is running already")
        OneAtATime.is_open, OneAtATime.built = True, OneAtATime.built + 1
        super().__init__()

    def close(self):
        OneAtATime.is_open = False


class Signals(gym.Wrapper):
    """Counts the episodes that it has begun, which no seed undoes, and adds that number to each reward.

    It raises SIGTERM in the first step after as many resets with a seed as `SIGNAL_AT` says. Only evaluation envs get
    more than one of those.
    """

    seeded = episodes = 0

    def reset(self, *, seed=None, options=None):
        self.seeded, self.episodes = self.seeded + (seed is not None), self.episodes + 1
        return self.env.reset(seed=seed)

    def step(self, action):
        if os.environ.get("SIGNAL_AT") == str(self.seeded):
            del os.environ["SIGNAL_AT"]
            signal.raise_signal(signal.SIGTERM)
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.episodes, *rest

    def state_dict(self):
        return self.episodes

    def load_state_dict(self, episodes):
        self.episodes = episodes


def evaluator_first(cfg):
    """PPO, with the evaluator where DI-engine's examples have it."""
    import middleware as mw
    from pipeline import current_task
    from pipeline.envs import make_env_manager
    from pipeline.policies import make_policy

    task, env = current_task(), make_env_manager(cfg)
    policy = make_policy(cfg, env.observation_space, env.action_space)
    task.use(mw.interaction_evaluator(cfg, policy, make_env_manager(cfg, evaluation=True)))
    task.use(mw.StepCollector(cfg, policy, env)).use(mw.gae_estimator(cfg, policy)).use(mw.multistep_trainer(policy))
    task.use(mw.CkptSaver(policy, cfg.run_dir)).use(mw.online_logger(cfg))
    task.use(mw.termination_checker(cfg.max_env_step))


if "EndlessVector-v0" not in gym.registry:
    gym.register("EndlessVector-v0", vector_entry_point=f"{HERE}:EndlessVector")
