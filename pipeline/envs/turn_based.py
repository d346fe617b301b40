"""A PettingZoo AEC env behind the parallel API, in which each step is one agent's move."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from pipeline.kernel.errors import log

ByAgent = dict[Hashable, Any]


class TurnBasedEnv:
    """Passes on the action of the agent whose turn it is, and takes the steps that retire agents which have ended.

    A reward counts in the move that earns it if the env has it in `rewards`, and else when `last()` reports it.
    """

    def __init__(self, aec_env: Any) -> None:
        self.aec_env = aec_env
        self._has_warned = False

    def reset(self, seed: int | None = None, options: object = None) -> tuple[ByAgent, ByAgent]:
        env = self.aec_env
        env.reset(seed=seed, options=options)
        # What `rewards` has paid each agent: since its last turn, and in the whole episode.
        self._since_turn, self._in_episode = defaultdict[Hashable, float](float), defaultdict[Hashable, float](float)
        self._pays_through_last = False
        self._opening_rewards = {env.agent_selection: self._unpaid_reward()}
        playing = [agent for agent in env.agents if not self._has_ended(agent)]
        return self._observations(playing), dict(env.infos)

    def step(self, actions: Mapping[Hashable, object]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        env = self.aec_env
        env.step(actions[env.agent_selection])
        rewards, self._opening_rewards = defaultdict(float, self._opening_rewards), {}
        for agent, reward in env.rewards.items():
            for totals in (rewards, self._since_turn, self._in_episode):
                totals[agent] += float(reward)
        obs, terminations, truncations = self._observations(env.agents), dict(env.terminations), dict(env.truncations)
        infos = dict(env.infos)
        while env.agents:
            rewards[env.agent_selection] += self._unpaid_reward()
            if not self._has_ended(env.agent_selection):
                break
            env.step(None)
        for agent in env.agents:
            infos[agent]["active_agent"] = env.agent_selection
        return obs, dict(rewards), terminations, truncations, infos

    def _has_ended(self, agent: Hashable) -> bool:
        return bool(self.aec_env.terminations[agent] or self.aec_env.truncations[agent])

    def _observations(self, agents: list[Hashable]) -> ByAgent:
        """Observe for these agents. An env may show nothing to one that is not about to move."""
        return {agent: obs for agent in agents if (obs := self.aec_env.observe(agent)) is not None}

    def _unpaid_reward(self) -> float:
        """Return how much more `last()` gives the agent whose turn it is than `rewards` has since its last turn."""
        agent = self.aec_env.agent_selection
        reported, paid = float(self.aec_env.last(False)[1]), self._since_turn.pop(agent, 0.0)
        self._pays_through_last |= reported != 0
        # Some envs never add their `rewards` up for last(), and some never start that sum anew.
        if not self._pays_through_last or any(
            _agree(reported, each) for each in (paid, self._in_episode[agent] or paid)
        ):
            return 0.0
        if paid and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The env's last() gives %s a reward of %g, but its `rewards` add up to %g since that agent's last "
                "turn. That of last() is used. To make them agree, call _accumulate_rewards() in each step.",
                *(agent, reported, paid),
            )
        return reported - paid


def _agree(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-5)  # The env may sum in float32.
