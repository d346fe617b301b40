"""EnvPool's envs, for an `env.id` such as "envpool:Pong-v5"."""

import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data import trees
from pipeline.data.spaces import Space
from pipeline.data.trees import Tree
from pipeline.envs.batched.base import BatchedEnv, Outcome
from pipeline.envs.batched.single_env import SingleEnv
from pipeline.envs.scores import GOES_ON_KEY, LENGTH_KEY, RETURN_KEY
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_extra
from pipeline.system.threads import allowed_threads

PREFIX = "envpool:"
_LARGEST_INT = 2**31 - 1  # Also EnvPool's time limit for a task that has none.
_INSTEAD = {
    "seed": "Set the config's seed",
    "env_seed": "Set the config's seed",
    "num_threads": "Set threads, or env.kwargs.threads",
    "batch_size": "All envs step together, so leave it out",  # With fewer, the results come in any order.
}


class EnvPoolEnvs(BatchedEnv):
    """The `options` are those of `envpool.make`. EnvPool can't save its state, so a resume starts new episodes."""

    def __init__(self, num_envs: int, task_id: str, threads: int = 1, **options: Any) -> None:
        super().__init__(num_envs)
        self._envpool = envpool = import_extra("envpool", "envpool", f"env.id: {PREFIX}{task_id}")
        if task_id not in (known := envpool.list_all_envs()):
            guess = "".join(f"Did you mean '{PREFIX}{each}'? " for each in difflib.get_close_matches(task_id, known, 1))
            raise ConfigError(f"env.id: EnvPool has no env {task_id!r}. {guess}envpool.list_all_envs() lists them.")
        for key in options.keys() & _INSTEAD.keys():
            raise ConfigError(f"env.kwargs.{key}: rlpipe chooses this for EnvPool. {_INSTEAD[key]}.")
        if not isinstance(threads, int) or threads < 1:
            raise ConfigError(f"env.kwargs.threads must be a whole number from 1 on, not {threads!r}.")
        spec = envpool.make_spec(task_id, **options)
        if spec.config.max_num_players > 1:
            raise ConfigError(f"env.id: {PREFIX}{task_id} has several players, and only tasks for one are supported.")
        with warnings.catch_warnings(action="ignore"):  # That its bounds are rounded to float32.
            self.observation_space = _with_true_bounds(spec.gymnasium_observation_space)
            self.action_space = spec.gymnasium_action_space
        if spec.config.max_episode_steps < _LARGEST_INT:
            self.max_episode_steps = spec.config.max_episode_steps
        self._task_id, self._options = task_id, options | {"num_threads": min(num_envs, allowed_threads(threads))}
        self._is_atari = hasattr(spec.config, "episodic_life")
        self.render_fps = 60 / spec.config.frame_skip if self._is_atari else self.render_fps
        self._scores = np.zeros(num_envs)
        self._pool: Any = None

    def restart(self, seeds: Sequence[int] | None) -> Tree:
        """Build a new pool, since EnvPool takes seeds only then."""
        if seeds is None:
            self.random.next_step()
            seeds = self.random.integers(0, _LARGEST_INT).tolist()
        else:
            self.random.seed(seeds)
        self.close()
        options = self._options | {"max_episode_steps": self.max_episode_steps or _LARGEST_INT}
        own_seeds = [each & _LARGEST_INT for each in seeds]
        self._pool = self._envpool.make_gymnasium(self._task_id, num_envs=self.num_envs, seed=own_seeds, **options)
        self.elapsed[:] = self._scores[:] = 0
        with warnings.catch_warnings(action="ignore"):  # It builds its spaces again.
            return self._pool.reset()[0]

    def advance(self, action: Tree) -> Outcome:
        final_obs, reward, terminated, truncated, info = self._pool.step(action)
        del info["env_id"], info["players"]
        if self._is_atari:
            info |= self._whole_games(info, terminated, truncated)
        obs = final_obs
        if len(ended := np.flatnonzero(terminated | truncated)):
            # EnvPool spends an env's next step on its reset, so take that now. Its `reset` would not go on with a game.
            first_obs, *_, first_info = self._pool.step(trees.take(action, ended), ended)
            obs = _with_rows(final_obs, first_info["env_id"], first_obs)
        return Outcome(obs, reward, terminated, truncated, final_obs, info)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def render(self, env_id: int) -> np.ndarray:
        return np.asarray(self._pool.render([env_id])[0])

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _whole_games(self, info: Mapping[str, Tree], terminated: Tree, truncated: Tree) -> dict[str, np.ndarray]:
        """Report each game's own score, which the options `episodic_life` and `reward_clip` would hide."""
        self._scores += info["reward"]
        self.elapsed += 1
        goes_on = terminated & (info["terminated"] == 0)
        scores = {RETURN_KEY: self._scores.copy(), LENGTH_KEY: self.elapsed.copy(), GOES_ON_KEY: goes_on}
        ended = (terminated | truncated) & ~goes_on
        self.elapsed[ended] = self._scores[ended] = 0
        return scores


def make_single(task_id: str, **options: Any) -> SingleEnv:
    """Build one of EnvPool's envs as a Gymnasium env, for the other managers and for filming."""
    return SingleEnv(EnvPoolEnvs(1, task_id, **options), options.get("render_mode"))


def _with_true_bounds(space: Space) -> Space:
    """Open a Box that EnvPool means to be unbounded, and has given the least positive float as its lower bound."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _with_true_bounds(part)) for name, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        is_unbounded = (space.low == np.finfo(space.low.dtype).tiny).all()
        return spaces.Box(-np.inf, np.inf, space.shape, space.low.dtype.type) if is_unbounded else space
    return space


def _with_rows(obs: Tree, env_ids: np.ndarray, rows: Tree) -> Tree:
    if isinstance(obs, dict):
        return {name: _with_rows(part, env_ids, rows[name]) for name, part in obs.items()}
    changed = obs.copy()
    changed[env_ids] = rows
    return changed
