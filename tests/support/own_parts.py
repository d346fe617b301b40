"""Replay parts and env managers as a user writes them, with public names only. Each keeps state of its own."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from pipeline import envs, replay

HERE = __name__


@dataclass
class Recent(replay.Sampler):
    """Draws from the newest rows, in a window that cycles through three widths."""

    window: Annotated[int, Field(ge=1)] = 1000

    def __post_init__(self):
        super().__post_init__()
        self.draws = 0

    def draw(self, batch_size, stream):
        width = min(self.window + self.draws % 3, len(self.writer))
        self.draws += 1
        return replay.Draw(self.writer.slots_by_age((stream.take(batch_size) * width).astype(int)))

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


class Counting(replay.PrioritizedSampler):
    """No dataclass, and its option is kept under another name."""

    def __init__(self, bonus: int = 1, **options):
        super().__init__(**options)
        self._step = bonus

    def attach(self, memory, writer, episodes):
        super().attach(memory, writer, episodes)
        self.counts = memory.per_slot("counts", np.int64)

    def draw(self, batch_size, stream):
        draw = super().draw(batch_size, stream)
        self.counts[draw.slots] += self._step
        draw.info["count"] = self.counts[draw.slots]
        return draw


@dataclass
class Shifted(replay.NStep):
    shift: float = 0.0

    def gather(self, draw, storage, episodes):
        rows = super().gather(draw, storage, episodes)
        return rows | {"reward": rows["reward"] + np.float32(self.shift)}


@dataclass
class Picky(replay.RoundRobinWriter):
    most: float = 1e9

    def check(self, rows):
        if rows["reward"].max() > self.most:
            raise ValueError("too rich")


@dataclass
class EveryNth(replay.UnorderedWriter):
    """Keeps every n-th row, and fills the slots from the last one down."""

    n: int = 2

    def attach(self, memory):
        super().attach(memory)
        self.seen = memory.array("seen", (1,), np.int64)

    def choose_slots(self, rows, count):
        numbers = self.seen[0] + np.arange(count)
        self.seen[0] += count
        return np.where(numbers % self.n, -1, (-1 - numbers // self.n) % self.capacity)


@dataclass
class Tagged(replay.MemmapStorage):
    tag: int = 0

    def collate(self, rows):
        return super().collate(rows | {"tag": np.full(len(rows["reward"]), self.tag)})


@dataclass
class Scaled(replay.Storage):
    scale: float = 1.0

    def attach(self, memory):
        super().attach(memory)
        self.capacity, self.arrays = memory.capacity, {}

    def add_columns(self, examples):
        super().add_columns(examples)
        self.arrays |= {name: np.zeros((self.capacity, *each.shape[1:]), each.dtype) for name, each in examples.items()}

    def write(self, slots, rows):
        for name, values in rows.items():
            self.arrays[name][slots] = values * self.scale if name == "reward" else values

    def read(self, slots, names=None):
        return {name: array[slots] for name, array in self.arrays.items() if names is None or name in names}

    def state_dict(self, used_slots):
        return {name: array[:used_slots] for name, array in self.arrays.items()}

    def load_state_dict(self, state):
        for name, rows in state.items():
            self.arrays[name][: len(rows)] = rows


class Paying(envs.SerialEnvManager):
    """Adds `bonus` to the rewards of every third step."""

    def __init__(self, env_fns, bonus: float = 0.0, **options):
        super().__init__(env_fns, **options)
        self.bonus, self.steps = bonus, 0

    def step(self, actions):
        timestep, self.steps = super().step(actions), self.steps + 1
        timestep.reward = timestep.reward + np.float32(self.bonus * (self.steps % 3 == 0))
        return timestep

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


class InTurn(envs.LockstepEnvManager):
    def open_envs(self):
        self.envs = [make() for make in self.env_fns]
        return self.envs[0].observation_space, self.envs[0].action_space

    def reset_env(self, env_id, seed):
        return self.envs[env_id].reset(seed=seed)

    def step_envs(self, actions):
        return [env.step(action) for env, action in zip(self.envs, actions, strict=True)]

    def close_envs(self):
        for env in self.envs:
            env.close()

    def get_env(self, env_id):
        return self.envs[env_id]


class SavingCartPoles(InTurn):
    def save_envs(self):
        return [(env.unwrapped.state, env._elapsed_steps, env.np_random.bit_generator.state) for env in self.envs]

    def restore_envs(self, state):
        for env, saved in zip(self.envs, state, strict=True):
            env.unwrapped.state, env._elapsed_steps, env.np_random.bit_generator.state = saved
