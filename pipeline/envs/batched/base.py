"""`BatchedEnv`, the interface of envs that step as whole arrays."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space
from pipeline.data.trees import Tree
from pipeline.envs.batched.random_streams import RandomStreams
from pipeline.kernel.errors import UsageError


class Outcome(NamedTuple):
    """One step of all envs, a row each. Where an episode has ended, `obs` is the next one's first observation.

    `final_obs` is what the step led to before any reset. `info` holds further columns, for `env.info_keys`.
    """

    obs: Tree
    reward: Tree
    terminated: Tree
    truncated: Tree
    final_obs: Tree
    info: Mapping[str, Tree] = MappingProxyType({})


class BatchedEnv:
    """`num_envs` copies of a task, whose state is arrays with a row for each.

    A subclass sets the two spaces, which describe one env, and defines `reset` and `step`. It may return the same
    arrays each time and change them in place. A simulator that resets its envs itself defines `restart` and
    `advance` instead.

    Attributes:
        max_episode_steps: The step at which `advance` truncates an episode, if any.
        elapsed: The steps that each env's episode has had.
        random: A random stream for each env.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    render_fps: float = 30
    is_compiled: ClassVar[bool] = False

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.elapsed = np.zeros(num_envs, np.int64)
        self.random = RandomStreams(num_envs)

    def reset(self, mask: Tree) -> Tree:
        """Start a new episode in the envs where `mask` is true, and return the observations of all envs."""
        raise UsageError(f"{type(self).__name__} needs a method reset(mask), which returns all observations.")

    def step(self, action: Tree) -> tuple[Tree, Tree, Tree]:
        """Step all envs, reset none, and return their observations, rewards, and whether each has terminated."""
        raise UsageError(f"{type(self).__name__} needs a method step(action), which returns obs, reward, terminated.")

    def restart(self, seeds: Sequence[int] | None) -> Tree:
        """Start a new episode in every env, from these seeds if there are any, and return the observations."""
        self.random.seed(seeds) if seeds is not None else self.random.next_step()
        self.elapsed[:] = 0
        return self.reset(self.elapsed == 0)

    def advance(self, action: Tree) -> Outcome:
        """Step all envs, apply the time limit, and reset those whose episodes have ended."""
        outcome = self.step_and_count(action)
        if not (done := np.logical_or(outcome.terminated, outcome.truncated)).any():
            return outcome
        kept = copy.deepcopy(outcome[1:5])  # The reset may overwrite them.
        return Outcome(self.reset_ended(done), *kept)

    def step_and_count(self, action: Tree) -> Outcome:
        """Do the first half of `advance`, which resets nothing."""
        self.random.next_step()
        if len(result := self.step(action)) != 3:
            raise UsageError(f"{type(self).__name__}.step must return obs, reward, terminated, not {len(result)} values.")
        obs, reward, terminated = result
        self.elapsed += 1
        return Outcome(obs, reward, terminated, self.elapsed >= (self.max_episode_steps or np.inf), obs)

    def reset_ended(self, mask: Tree) -> Tree:
        """Do the second half of `advance`, and return all observations."""
        self.elapsed[mask] = 0
        return self.reset(mask)

    def state_dict(self) -> dict[str, Any]:
        """Return all that the coming steps depend on. By default: `random`, and the attributes that are numeric."""
        numeric = {name: each for name, each in vars(self).items() if _is_numeric(each) and name not in _SETTINGS}
        return numeric | {"random": self.random.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back a result of `state_dict`. Arrays are overwritten in place, since a simulator may share them."""
        self.random.load_state_dict(state["random"])
        for name in state.keys() - {"random"}:
            present, saved = getattr(self, name, None), state[name]
            if isinstance(present, np.ndarray) and present.shape == saved.shape and present.dtype == saved.dtype:
                if present.flags.writeable:
                    present[...] = saved
            else:
                setattr(self, name, trees.map_leaves(lambda leaf: leaf.copy() if np.ndim(leaf) else leaf, saved))

    def get_attr(self, name: str, env_ids: Sequence[int]) -> list[object]:
        """Return an attribute for each of these envs: its row if it has one for each env, and else all of it."""
        value = getattr(self, name)
        return [value[each].copy() for each in env_ids] if self._has_rows(value) else [value] * len(env_ids)

    def set_attr(self, name: str, value: object, env_ids: Sequence[int]) -> None:
        """Set these envs' rows of an attribute, or for all envs, an attribute that has no rows."""
        if self._has_rows(present := getattr(self, name)):
            present[list(env_ids)] = value
        elif len(env_ids) < self.num_envs:
            raise UsageError(f"{name} is one value for all envs. Leave out env_ids, or give it a row for each env.")
        else:
            setattr(self, name, value)

    def render(self, env_id: int) -> np.ndarray:
        """Return a picture of one env, as uint8 [height, width, 3]."""
        raise UsageError(f"{type(self).__name__} has no method render(env_id), so it can't be filmed.")

    def close(self) -> None:
        """Release whatever the env holds."""

    def _has_rows(self, value: object) -> bool:
        return isinstance(value, np.ndarray) and value.shape[:1] == (self.num_envs,)


_SETTINGS = ("num_envs", "max_episode_steps")


def makes_batches(creator: Callable[..., object]) -> bool:
    """Tell a `BatchedEnv` class, or a function that takes `num_envs`, from what builds a single env."""
    if isinstance(creator, type):
        return issubclass(creator, BatchedEnv)
    return "num_envs" in inspect.signature(creator).parameters


def _is_numeric(value: object) -> bool:
    if type(value) is dict:
        return bool(value) and all(isinstance(key, str) and _is_numeric(each) for key, each in value.items())
    return isinstance(value, int | float | np.number | np.bool_) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    )
