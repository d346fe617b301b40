"""The part of `PolicyProtocol` that is the same in every built-in policy, for one agent or for a team."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from pipeline.config.validated import Config
from pipeline.data.spaces import Space, to_plain
from pipeline.policies.protocol import (
    ActingState,
    LearnerGroup,
    PolicyConnectors,
    PolicyDescription,
    TransitionHook,
)


class StockPolicy(ABC):
    """A policy that a config can rebuild. It acts with `model` and `connectors` alone, and `greedy` changes nothing."""

    cfg: Config
    observation_space: Space
    action_space: Space
    device: torch.device
    model: Any  # An `nn.Module`, whose submodules each algorithm knows by name.
    connectors: PolicyConnectors
    network_was_passed: bool
    learners: LearnerGroup | None = None

    state_may_be_infinite = False
    can_share_updates = True
    loads_whole_acting_state = True

    @property
    @abstractmethod
    def updates(self) -> int: ...

    @property
    @abstractmethod
    def was_customized(self) -> bool:
        """Whether it acts or values in a way that the config, the connectors and the weights do not give away."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    def transition_hook(self) -> TransitionHook | None:
        return getattr(self, "process_transition", None)  # A subclass may define it.

    def evaluation_copy(self) -> None:
        return None

    def checkpoint_description(self) -> PolicyDescription:
        return PolicyDescription(
            observation_space=to_plain(self.observation_space),
            action_space=to_plain(self.action_space),
            network_was_passed=self.network_was_passed,
            was_customized=self.was_customized,
            connectors=self.connectors.describe(),
        )

    def checkpointed_objects(self) -> list[object]:
        return [self]

    def share_updates(self, group: LearnerGroup) -> None:
        self.learners = group

    def acting_state(self) -> ActingState:
        return {"model": self.model.state_dict(), "connectors": self.connectors.state_dict()}

    def load_acting_state(self, state: ActingState) -> None:
        self.model.load_state_dict(state["model"])
        self.connectors.load_state_dict(state["connectors"])
