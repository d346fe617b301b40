"""The requests that a manager makes of its envs, and their replies."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple

from pipeline.data.spaces import Space
from pipeline.data.trees import Tree
from pipeline.envs.faults import CALL, CLOSE, CONSTRUCTOR, RESET, STEP, Fault, Phase
from pipeline.envs.wrappers import AnyEnv

EnvFactory = Callable[[], AnyEnv]

# The methods of `EnvService`, whose signatures give the type of each one's argument and reply.
Method = Literal["build", "reset", "step", "call", "close"]
PHASE_OF: dict[Method, Phase] = {"build": CONSTRUCTOR, "reset": RESET, "step": STEP, "call": CALL, "close": CLOSE}

# Both are keyed by env id. A `Fault` may stand in for any reply.
Arguments = dict[int, Any]
Replies = dict[int, Any]


class BuildOrder(NamedTuple):
    """The argument of "build"."""

    factory: EnvFactory
    journal_bytes: int | None  # None keeps no journal.


class RunnerCall(NamedTuple):
    """The argument of a "call" that goes to a method of the `EnvRunner`, and not to its env."""

    method: Literal["info_entry", "state_dict", "restore", "lasting_state", "load_lasting_state"]
    arguments: tuple[object, ...] = ()


class EnvSpaces(NamedTuple):
    """The reply to "build"."""

    observation: Space
    action: Space


@dataclass(slots=True)
class EpisodeEnd:
    total_reward: float
    length: int
    reset_obs: Tree | Fault  # The next episode's first observation, or the fault of the reset.


@dataclass(slots=True)
class StepOutcome:
    """The reply to "step". If it ended an episode, `obs` is the final observation, and the env has been reset."""

    obs: Tree
    reward: float
    terminated: bool
    truncated: bool
    info: Any
    end: EpisodeEnd | None


class RestoreResult(Enum):
    """The reply to `EnvRunner.restore`."""

    EXACT = 0
    OTHER_REWARDS = 1  # The env is back at its observation, but paid other rewards on the way.
    FAILED = 2
