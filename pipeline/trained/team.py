"""A trained multi-agent policy, which acts for one agent at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.data.batch import to_tensors
from pipeline.data.spaces import example_rows, write_row
from pipeline.kernel.errors import UsageError
from pipeline.policies.ippo import IPPOPolicy
from pipeline.policies.mappo import MAPPOPolicy
from pipeline.runs.checkpoints.encoding import encode
from pipeline.trained.policy import TrainedPolicy


class TrainedTeam:
    """Acts for one agent at a time, with an RNN state for each. `policy` is the batched policy underneath."""

    def __init__(self, policy: IPPOPolicy) -> None:
        self.policy = policy
        self._agents = {
            agent: TrainedPolicy(policy.members[module]) for agent, module in policy.mapping.modules.items()
        }

    def act(self, obs: object, *, mask: object = None, agent: object = None) -> Any:
        """Return the greedy action for this agent's own observation."""
        return self._agents[self._name(agent)].act(self._seen(agent, obs), mask=mask)

    def value(self, obs: object, *, agent: object = None) -> float:
        """Estimate this agent's return. MAPPO's critic takes the env's dict of all active agents' observations."""
        name, policy = self._name(agent), self.policy
        if not isinstance(policy, MAPPOPolicy):
            return float(self._agents[name].value(self._seen(agent, obs)))
        given = {str(key): each for key, each in obs.items()} if isinstance(obs, Mapping) else {}
        if name not in given or not given.keys() <= self._agents.keys():
            raise UsageError(f"MAPPO's critic sees all agents. Pass a dict from {list(self._agents)} to observations.")
        space: Any = policy.observation_space
        joint = example_rows(space, 1)
        for other, seen in given.items():
            write_row(space[other]["obs"], joint[other]["obs"], 0, seen)
            joint[other]["active"] = np.ones(1, bool)
        central = policy.critic_input(policy.mapping.observed(name, joint[name]["obs"]), joint)
        return float(policy.members[f"{policy.mapping.modules[name]}/critic"].value(to_tensors(central)))

    def reset(self) -> None:
        """Start a new episode for all agents."""
        for each in self._agents.values():
            each.reset()

    def state_dict(self) -> dict[str, torch.Tensor]:
        statistics: dict[str, Any] = {}
        encode(self.policy.connectors.state_dict(), statistics, "connectors")
        return dict(self.policy.model.state_dict()) | {name: torch.as_tensor(each) for name, each in statistics.items()}

    def _name(self, agent: object) -> str:
        if str(agent) not in self._agents:
            raise UsageError(f"This policy plays several agents. Pass agent=, one of {list(self._agents)}.")
        return str(agent)

    def _seen(self, agent: object, obs: object) -> object:
        mapping = self.policy.mapping
        peers = mapping.agents[mapping.modules[str(agent)]]
        return {"agent": peers.index(str(agent)), "obs": obs} if len(peers) > 1 else obs
