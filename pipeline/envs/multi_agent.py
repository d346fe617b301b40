"""PettingZoo envs as Gymnasium envs, so that every manager can step, restart and resume them."""

import importlib.util
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from pipeline.data.masks import MaskPlace, check_allows_some, choice_sizes, flat_mask, sample_allowed
from pipeline.data.spaces import example_rows, split_rows
from pipeline.envs.infos import entry_of
from pipeline.envs.wrappers import StepResult
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.system.imports import import_module

SEATS = LEARNER, OPPONENT = "learner", "opponent"
_NAMING = (
    'Name a PettingZoo env as "package:name", where name is a registered id, a module that has '
    "parallel_env or env, or a class or function."
)


class JointEnv(gym.Env[Any, Any]):
    """A step of all agents at once, which pays the mean of their rewards and ends when none is left.

    It observes for each agent `obs`, whether it is `active`, and the `reward` and `terminated` of the step that led
    here; with discrete actions, also `action_mask`. One that has left observes zeros, and its actions go nowhere.
    In a turn-based game, one that waits is allowed only its first action, which goes nowhere either.
    """

    def __init__(self, env: Any, mask_key: str | None) -> None:
        from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper as TurnBased

        if not hasattr(env, "possible_agents"):
            raise ConfigError(f"env.id: {type(env).__name__} is not a PettingZoo env. {_NAMING}")
        env = TurnBased(env) if hasattr(env, "agent_iter") else env
        self._turns = env.aec_env if isinstance(env, TurnBased) else None
        self.agents_env, self._mask_key = env, mask_key
        self._agents = {str(agent): agent for agent in env.possible_agents}
        self._actions = {name: env.action_space(agent) for name, agent in self._agents.items()}
        seen = {name: env.observation_space(agent) for name, agent in self._agents.items()}
        self._absent = {name: split_rows(space, example_rows(space, 1))[0] for name, space in seen.items()}
        self._places = {name: MaskPlace(mask_key, space, self._actions[name]) for name, space in seen.items()}
        self.action_space = spaces.Dict(list(self._actions.items()))
        self.observation_space = spaces.Dict([(name, _agent_space(seen[name], self._actions[name])) for name in seen])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # A seed for every episode, so that this env's generator is all that a resumed run must restore.
        obs, infos = self.agents_env.reset(seed=int(self.np_random.integers(2**31)), options=options)
        return self._joint(obs, {}, {}, {}, infos)

    def step(self, action: Any) -> StepResult:
        results = self.agents_env.step({agent: action[str(agent)] for agent in self._active})
        _, rewards, terminations, _, _ = results
        acted, (obs, info) = self._active, self._joint(*results)
        is_terminal = not self._active and all(terminations.get(agent) for agent in acted)
        reward = sum(map(float, rewards.values())) / len(self._agents)
        return obs, reward, is_terminal, not (self._active or is_terminal), info

    def is_waiting(self, name: str) -> bool:
        return self._turns is not None and self._turns.agent_selection != self._agents[name]

    def close(self) -> None:
        self.agents_env.close()

    def _joint(self, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> tuple[Any, Any]:
        self._active = [
            each for each in self.agents_env.agents if not (terminations.get(each) or truncations.get(each))
        ]
        joint = {}
        for name, agent in self._agents.items():
            joint[name] = own = {
                "obs": obs.get(agent, self._absent[name]),
                "active": agent in self._active,
                "reward": rewards.get(agent, 0.0),
                "terminated": bool(terminations.get(agent)),
            }
            if sizes := choice_sizes(self._actions[name]):
                found = self._places[name].read(own["obs"])
                found = entry_of(infos.get(agent), self._mask_key or "") if found is None else found
                mask = flat_mask(self._actions[name], found)
                if own["active"] and self.is_waiting(name):
                    mask = np.concatenate([np.arange(size) == 0 for size in sizes])
                own["action_mask"] = check_allows_some(mask, sizes) if own["active"] else mask | ~mask.any()
        return joint, {str(agent): info for agent, info in infos.items()}


class Seated(gym.Wrapper[Any, Any, Any, Any]):
    """A two-agent `JointEnv` whose agents become the `learner` and the `opponent`, by lot in each episode.

    Rewards and ends are the learner's. `draw` is a number in [0, 1) that holds for the episode.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        seen, actions = (list(each.values()) for each in (env.observation_space, env.action_space))
        if len(seen) != 2 or seen[0] != seen[1] or actions[0] != actions[1]:
            raise ConfigError(
                f"self_play: this takes two agents with the same spaces, but the env has {list(env.action_space)}, "
                f"which act in {actions}. For others, use policy.type=ippo or mappo."
            )
        draw = spaces.Box(0, 1, (), np.float64)
        self.observation_space = spaces.Dict([(LEARNER, seen[0]), (OPPONENT, seen[0]), ("draw", draw)])
        self.action_space = spaces.Dict([(seat, actions[0]) for seat in SEATS])

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        if not all(each["active"] for each in obs.values()):
            raise UsageError("Self-play needs both agents from an episode's start. Use policy.type=ippo or mappo.")
        self._names, self._draw = list(obs)[:: self.np_random.choice([1, -1])], self.np_random.random()
        return self._seated(obs), info.get(self._names[0], {})

    def step(self, action: Any) -> StepResult:
        obs, _, _, _, info = self.env.step(dict(zip(self._names, (action[seat] for seat in SEATS), strict=True)))
        own = obs[self._names[0]]
        is_cut = not (own["active"] or own["terminated"])
        return self._seated(obs), own["reward"], own["terminated"], is_cut, info.get(self._names[0], {})

    @property
    def learner_waits(self) -> bool:
        return bool(self.get_wrapper_attr("is_waiting")(self._names[0]))

    def _seated(self, obs: Any) -> Any:
        return {LEARNER: obs[self._names[0]], OPPONENT: obs[self._names[1]], "draw": self._draw}


class AgainstRandom(gym.Wrapper[Any, Any, Any, Any]):
    """A `Seated` env as the learner sees it, with an opponent that takes random legal actions."""

    def __init__(self, env: Any, mask_key: str | None) -> None:
        super().__init__(env)
        self._game = env
        self.observation_space, self.action_space = env.observation_space[LEARNER]["obs"], env.action_space[LEARNER]
        self._mask_key = mask_key

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.action_space.seed(int(self.np_random.integers(2**31)))
        obs, info = self._own(obs, info)
        if not self._game.learner_waits:
            return obs, info
        obs, _, terminated, truncated, info = self.step(self.action_space.sample())
        return self.reset() if terminated or truncated else (obs, info)

    def step(self, action: Any) -> StepResult:
        """Goes on until it is the learner's turn again."""
        total = 0.0
        while True:
            obs, reward, terminated, truncated, info = self._exchange(action)
            total += float(reward)
            if terminated or truncated or not self._game.learner_waits:
                return obs, total, terminated, truncated, info

    def _exchange(self, action: Any) -> StepResult:
        space = self.action_space
        reply = space.sample() if self._allowed is None else sample_allowed(space, self._allowed)
        obs, reward, terminated, truncated, info = self._game.step({LEARNER: action, OPPONENT: reply})
        obs, info = self._own(obs, info)
        return obs, reward, terminated, truncated, info

    def _own(self, obs: Any, info: Any) -> tuple[Any, Any]:
        self._allowed, own = obs[OPPONENT].get("action_mask"), obs[LEARNER]
        return own["obs"], {**info, self._mask_key: own["action_mask"]} if "action_mask" in own else info


def agents_spec(env_id: str, wrap: Callable[[Any], gym.Env[Any, Any]]) -> EnvSpec:
    """For `wrap(the PettingZoo env)`."""
    return EnvSpec(re.sub(r"\W", "_", env_id), entry_point=partial(_make, _creator(env_id), wrap))


def joint_view(env: Any, mask_key: str | None, *, is_battle: bool, evaluation: bool) -> gym.Env[Any, Any]:
    joint = JointEnv(env, mask_key)
    if not is_battle:
        return joint
    return AgainstRandom(Seated(joint), mask_key) if evaluation else Seated(joint)


def _make(creator: Any, wrap: Any, /, **kwargs: Any) -> Any:
    return wrap(creator(**kwargs))


def _creator(env_id: str) -> Any:
    if importlib.util.find_spec("pettingzoo") is None:
        raise ConfigError("env.id: several agents need an extra: pip install 'rlpipe[multiagent]'")
    import pettingzoo

    package, colon, name = env_id.rpartition(":")
    module = import_module(package, "env.id") if colon else None
    for kind in ("parallel", "aec"):
        if name in (registry := getattr(pettingzoo, f"{kind}_registry", {})):
            return partial(pettingzoo.make, kind, registry[name])
    found = getattr(module, name, None)
    if found is None and all(map(str.isidentifier, name.split("."))):
        found = import_module(f"{package}.{name}" if colon else name, "env.id")
    if not callable(found := getattr(found, "parallel_env", getattr(found, "env", found))):
        raise ConfigError(f"env.id: got {env_id!r}, but this config is for several agents. {_NAMING}")
    return found


def _agent_space(obs: gym.Space[Any], actions: gym.Space[Any]) -> spaces.Dict:
    flag, flags = spaces.Box(0, 1, (), np.bool_), sum(choice_sizes(actions))  # type: ignore[arg-type]
    parts = {"obs": obs, "active": flag, "reward": spaces.Box(-np.inf, np.inf, ()), "terminated": flag}
    return spaces.Dict(parts | ({"action_mask": spaces.Box(0, 1, (flags,), np.bool_)} if flags else {}))  # type: ignore[arg-type]
