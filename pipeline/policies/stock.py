"""What checkpoints, evaluation and launching rely on in a policy that a config can rebuild."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from pipeline.data.spaces import Space


class StockPolicy(ABC):
    """Acts with `model` and `connectors` alone, and its `greedy` changes nothing."""

    cfg: Any
    observation_space: Space
    action_space: Space
    device: torch.device
    model: Any
    connectors: Any
    network_was_passed: bool
    learners: Any = None  # Under `launch --learners`, the group that shares each update.

    @property
    @abstractmethod
    def updates(self) -> int: ...

    @property
    @abstractmethod
    def was_customized(self) -> bool:
        """Whether it acts or values in a way that the config, the connectors and the weights do not give away."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...
