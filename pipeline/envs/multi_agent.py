"""PettingZoo envs as Gymnasium envs, so that every manager can step, restart and resume them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pipeline.data.masks import MaskPlace, check_allows_some, choice_sizes, flat_mask, sample_allowed
from pipeline.data.spaces import Space, check_supported, example_rows, split_rows
from pipeline.envs.faults import BadData
from pipeline.envs.infos import entry_of
from pipeline.envs.turn_based import TurnBasedEnv
from pipeline.envs.wrappers import AnyEnv, StepResult
from pipeline.kernel.errors import ConfigError, UsageError

SEATS = LEARNER, OPPONENT = "learner", "opponent"
HOW_TO_NAME_AN_ENV = (
    'Name a PettingZoo env as "package:name", where name is a registered id, a module that has '
    "parallel_env or env, or a class or function."
)


class JointEnv(gym.Env[Any, Any]):
    """Steps all agents of a PettingZoo env at once. It pays the mean of their rewards, and ends when none is left.

    It observes for each agent `obs`, whether it is `active`, and the `reward` and `terminated` of the step that led
    here; with discrete actions, also `action_mask`. One that has left observes zeros, and its actions go nowhere.
    In a turn-based game, one that waits is allowed only its first action, which goes nowhere either.
    """

    def __init__(self, env: Any, mask_key: str | None) -> None:
        from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

        if not hasattr(env, "possible_agents"):
            raise ConfigError(f"env.id: {type(env).__name__} is not a PettingZoo env. {HOW_TO_NAME_AN_ENV}")
        self.agents_env = env = env.aec_env if isinstance(env, turn_based_aec_to_parallel_wrapper) else env
        self._is_turn_based, self._mask_key = hasattr(env, "agent_iter"), mask_key
        self._parallel_env = TurnBasedEnv(env) if self._is_turn_based else env
        self._agents = {str(agent): agent for agent in env.possible_agents}
        self._action_spaces = {name: env.action_space(agent) for name, agent in self._agents.items()}
        obs_spaces = {name: env.observation_space(agent) for name, agent in self._agents.items()}
        for name in self._agents:
            check_supported(obs_spaces[name], f"{name}'s observation space")
            check_supported(self._action_spaces[name], f"{name}'s action space")
        self._obs_when_absent = {
            name: split_rows(space, example_rows(space, 1))[0] for name, space in obs_spaces.items()
        }
        self._mask_places = {
            name: MaskPlace(mask_key, space, self._action_spaces[name]) for name, space in obs_spaces.items()
        }
        self.action_space = spaces.Dict(list(self._action_spaces.items()))
        self.observation_space = spaces.Dict(
            [(name, _agent_space(obs_spaces[name], self._action_spaces[name])) for name in obs_spaces]
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # Every episode is seeded, so that this env's generator is all that a resumed run must restore.
        obs, infos = self._parallel_env.reset(seed=int(self.np_random.integers(2**31)), options=options)
        return self._joint_obs_and_info(obs, {}, {}, {}, infos)

    def step(self, action: Any) -> StepResult:
        results = self._parallel_env.step({agent: action[str(agent)] for agent in self._active})
        _, rewards, terminations, _, _ = results
        acted, (obs, info) = self._active, self._joint_obs_and_info(*results)
        is_terminal = not self._active and all(terminations.get(agent) for agent in acted)
        reward = sum(map(float, rewards.values())) / len(self._agents)
        return obs, reward, is_terminal, not (self._active or is_terminal), info

    def is_waiting(self, name: str) -> bool:
        return self._is_turn_based and self.agents_env.agent_selection != self._agents[name]

    def close(self) -> None:
        self.agents_env.close()

    def _joint_obs_and_info(
        self, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> tuple[Any, Any]:
        self._active = [
            each for each in self.agents_env.agents if not (terminations.get(each) or truncations.get(each))
        ]
        joint = {}
        for name, agent in self._agents.items():
            if self._is_turn_based and agent in self._active and agent not in obs and not self.is_waiting(name):
                raise BadData(f"it is {name}'s turn, but observe() gives it None")
            joint[name] = own = {
                "obs": obs.get(agent, self._obs_when_absent[name]),
                "active": agent in self._active,
                "reward": rewards.get(agent, 0.0),
                "terminated": bool(terminations.get(agent)),
            }
            if sizes := choice_sizes(self._action_spaces[name]):
                found = self._mask_places[name].read(own["obs"])
                found = entry_of(infos.get(agent), self._mask_key or "") if found is None else found
                mask = flat_mask(self._action_spaces[name], found)
                if own["active"] and self.is_waiting(name):
                    mask = np.concatenate([np.arange(size) == 0 for size in sizes])
                own["action_mask"] = check_allows_some(mask, sizes) if own["active"] else mask | ~mask.any()
        return joint, {str(agent): info for agent, info in infos.items()}


class SelfPlayEnv(gym.Wrapper[Any, Any, Any, Any]):
    """A two-agent `JointEnv` whose agents become the `learner` and the `opponent`, at random in each episode.

    Rewards and ends are the learner's. The observation's `draw` is a random number in [0, 1), fixed per episode.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        obs_spaces, actions = (list(each.values()) for each in (env.observation_space, env.action_space))
        if len(obs_spaces) != 2 or obs_spaces[0] != obs_spaces[1] or actions[0] != actions[1]:
            raise ConfigError(
                f"self_play: this takes two agents with the same spaces, but the env has {list(env.action_space)}, "
                f"which act in {actions}. For others, use policy.type=ippo or mappo."
            )
        draw = spaces.Box(0, 1, (), np.float64)
        self.observation_space = spaces.Dict([(LEARNER, obs_spaces[0]), (OPPONENT, obs_spaces[0]), ("draw", draw)])
        self.action_space = spaces.Dict([(seat, actions[0]) for seat in SEATS])

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        if not all(each["active"] for each in obs.values()):
            raise UsageError("Self-play needs both agents from an episode's start. Use policy.type=ippo or mappo.")
        self._learner, self._opponent = list(obs)[:: self.np_random.choice([1, -1])]
        self._draw = self.np_random.random()
        return self._obs_by_seat(obs), info.get(self._learner, {})

    def step(self, action: Any) -> StepResult:
        obs, _, _, _, info = self.env.step({self._learner: action[LEARNER], self._opponent: action[OPPONENT]})
        own = obs[self._learner]
        is_cut = not (own["active"] or own["terminated"])
        return self._obs_by_seat(obs), own["reward"], own["terminated"], is_cut, info.get(self._learner, {})

    @property
    def learner_waits(self) -> bool:
        return bool(self.get_wrapper_attr("is_waiting")(self._learner))

    def _obs_by_seat(self, obs: Any) -> Any:
        return {LEARNER: obs[self._learner], OPPONENT: obs[self._opponent], "draw": self._draw}


class RandomOpponentEnv(gym.Wrapper[Any, Any, Any, Any]):
    """A `SelfPlayEnv` env as the learner sees it, with an opponent that takes random legal actions."""

    def __init__(self, env: Any, mask_key: str | None) -> None:
        super().__init__(env)
        self._game = env
        self.observation_space, self.action_space = env.observation_space[LEARNER]["obs"], env.action_space[LEARNER]
        self._mask_key = mask_key

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.action_space.seed(int(self.np_random.integers(2**31)))
        obs, info = self._learners_view(obs, info)
        if not self._game.learner_waits:
            return obs, info
        obs, _, terminated, truncated, info = self.step(self.action_space.sample())
        return self.reset() if terminated or truncated else (obs, info)

    def step(self, action: Any) -> StepResult:
        """Step until it is the learner's turn again."""
        total = 0.0
        while True:
            obs, reward, terminated, truncated, info = self._step_both(action)
            total += float(reward)
            if terminated or truncated or not self._game.learner_waits:
                return obs, total, terminated, truncated, info

    def _step_both(self, action: Any) -> StepResult:
        space = self.action_space
        opponent_action = space.sample() if self._opponent_mask is None else sample_allowed(space, self._opponent_mask)
        obs, reward, terminated, truncated, info = self._game.step({LEARNER: action, OPPONENT: opponent_action})
        obs, info = self._learners_view(obs, info)
        return obs, reward, terminated, truncated, info

    def _learners_view(self, obs: Any, info: Any) -> tuple[Any, Any]:
        self._opponent_mask, own = obs[OPPONENT].get("action_mask"), obs[LEARNER]
        return own["obs"], {**info, self._mask_key: own["action_mask"]} if "action_mask" in own else info


def wrap_pettingzoo(env: Any, mask_key: str | None, *, is_self_play: bool, evaluation: bool) -> AnyEnv:
    """Wrap a PettingZoo env for a team, for training by self-play, or for evaluating that."""
    joint = JointEnv(env, mask_key)
    if not is_self_play:
        return joint
    return RandomOpponentEnv(SelfPlayEnv(joint), mask_key) if evaluation else SelfPlayEnv(joint)


def _agent_space(obs: Space, actions: Space) -> spaces.Dict:
    flag, flags = spaces.Box(0, 1, (), np.bool_), sum(choice_sizes(actions))  # type: ignore[arg-type]
    parts = {"obs": obs, "active": flag, "reward": spaces.Box(-np.inf, np.inf, ()), "terminated": flag}
    return spaces.Dict(parts | ({"action_mask": spaces.Box(0, 1, (flags,), np.bool_)} if flags else {}))  # type: ignore[arg-type]
