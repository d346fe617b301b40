"""The manager of a `BatchedEnv`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import check_supported, conform, from_tree
from pipeline.data.trees import Tree
from pipeline.envs.batched.base import BatchedEnv, Outcome
from pipeline.envs.faults import CALL, CONSTRUCTOR, ENV_ERRORS, RESET, STEP, BadData, EnvError, Fault, Phase
from pipeline.envs.infos import VectorInfos
from pipeline.envs.manager import EnvManager
from pipeline.envs.timestep import Episode, Ready, Timestep
from pipeline.envs.validation import BadRow, checked_reward_batch, copy_obs_batch, make_batch_check
from pipeline.envs.workers import attributes
from pipeline.envs.workers.messages import EnvSpaces
from pipeline.kernel.errors import UsageError

T = TypeVar("T")


class BatchedEnvManager(EnvManager):
    """Takes a function that builds a `BatchedEnv` for a number of envs, such as its class.

    Attributes:
        env: The `BatchedEnv`, from the launch on.
        returns: Each env's return so far in its episode.
        lengths: Each env's steps so far in its episode.
    """

    env: BatchedEnv

    def __init__(self, make: Callable[[int], BatchedEnv], env_num: int, *, info_keys: Sequence[str] = ()) -> None:
        super().__init__(env_num, info_keys=info_keys)
        self._make, self._is_built = make, False
        self.returns, self.lengths = np.zeros(env_num), np.zeros(env_num, np.int64)

    def for_evaluation(self, fallback_limit: int) -> EnvManager:
        twin = BatchedEnvManager(self._make, self.env_num)
        twin.fallback_limit = fallback_limit
        return twin

    @property
    def is_compiled(self) -> bool:
        """Whether native code can step the envs."""
        self._launch()
        return self.env.is_compiled

    def go_on_from(self, obs: Tree, first: np.ndarray) -> None:
        """Note the observations at which native code has left the envs, having kept `returns` and `lengths` itself."""
        self._ready = Ready(self._ids, obs, first)

    def lasting_state(self) -> list[Any]:
        return [self.env.state_dict()] if self._is_built else []

    def load_lasting_state(self, states: list[Any]) -> None:
        for state in states:
            self.launch()
            self.env.load_state_dict(state)

    def _read_spaces(self) -> None:
        self._launch()  # It is kept for the launch, since a simulator may take long to build.

    def _launch(self) -> None:
        if self._is_built:
            return
        self.env = env = self._guarded(CONSTRUCTOR, partial(self._make, self.env_num))
        if not isinstance(env, BatchedEnv) or getattr(env, "num_envs", None) != self.env_num:
            raise UsageError(f"Expected a BatchedEnv whose constructor calls super().__init__({self.env_num}), not {env!r}.")
        self._is_built, self._known_spaces = True, EnvSpaces(env.observation_space, env.action_space)
        for space in self._known_spaces:
            check_supported(space)
        self._check_values = make_batch_check(env.observation_space)

    def _prepare_episodes(self) -> None:
        if self.fallback_limit is not None and self.env.max_episode_steps is None:
            self.env.max_episode_steps = self.fallback_limit

    def _reset(self, seeds: list[int] | None) -> Ready:
        self.returns[:] = self.lengths[:] = 0
        obs = self._guarded(RESET, lambda: self._checked(self.env.restart(seeds)))
        return Ready(self._ids, obs, np.ones(self.env_num, bool))

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        action = conform(self.action_space, actions, self.env_num)
        return self._guarded(STEP, partial(self._advance, action))

    def _advance(self, action: Tree) -> tuple[Timestep, Ready]:
        self.lengths += 1
        outcome: Outcome = self.env.advance(from_tree(self.action_space, trees.map_leaves(np.ndarray.copy, action)))
        reward = checked_reward_batch(outcome.reward, self.env_num)
        terminated, truncated = self._flags("terminated", outcome.terminated), self._flags("truncated", outcome.truncated)
        self.returns += reward
        obs = final_obs = self._checked(outcome.obs)
        done, finished = terminated | truncated, []
        if len(ended := done.nonzero()[0]):
            final_obs = self._checked(outcome.final_obs)
            finished = list(map(Episode, ended.tolist(), self.returns[ended].tolist(), self.lengths[ended].tolist()))
            self.returns[ended] = self.lengths[ended] = 0
        infos = VectorInfos(outcome.info and trees.map_leaves(np.copy, dict(outcome.info)), self._ids, self.env_num)
        flags = terminated, truncated, done
        timestep = Timestep(self._ids, final_obs, reward.astype(np.float32), *flags, infos, action, finished)
        return timestep, Ready(self._ids, obs, done)

    def _flags(self, name: str, given: object) -> np.ndarray:
        if (flags := np.array(given, bool)).shape != (self.env_num,):
            raise BadData(f"{name} has shape {flags.shape}, not {(self.env_num,)}")
        return flags

    def _checked(self, given: object) -> Tree:
        self._check_values(obs := copy_obs_batch(self.observation_space, given, self.env_num))
        return obs

    def _guarded(self, phase: Phase, work: Callable[[], T]) -> T:
        try:
            return work()
        except EnvError:
            self.close()
            raise
        except ENV_ERRORS as error:
            env_id, fault = getattr(error, "env_id", None) if isinstance(error, BadRow) else None, Fault.of(error, phase)
            if env_id is not None and phase == STEP:
                fault.problem += f", at step {self.lengths[env_id]} of its episode"
            if phase != CALL:
                self.close()
            raise fault.error(env_id) from None

    def _apply(self, function: Any, env_ids: list[int]) -> list[Any]:
        name, *arguments = function.args
        if function.func is attributes.get_attribute:
            return self._guarded(CALL, partial(self.env.get_attr, name, env_ids))
        if function.func is attributes.set_attribute:
            return [self._guarded(CALL, partial(self.env.set_attr, name, *arguments, env_ids))] * len(env_ids)
        if len(env_ids) < self.env_num:
            raise UsageError("A BatchedEnv's methods are called for all envs at once. Leave out env_ids.")
        return [self._guarded(CALL, lambda: getattr(self.env, name)(*arguments[0], **arguments[1]))] * len(env_ids)

    def _read_layers(self, read: Callable[[object], list[T]]) -> list[list[T]]:
        return [[]]  # It has no wrappers.

    def _episode_states(self, ready: Ready) -> dict[str, Any]:
        waiting = {"obs": ready.obs, "first": ready.first, "returns": self.returns, "lengths": self.lengths}
        return {"env": self.env.state_dict(), **waiting}

    def _restore_episodes(self, episodes: dict[str, Any]) -> list[int]:
        if not episodes.get("env"):
            return list(range(self.env_num))
        self.env.load_state_dict(episodes["env"])
        self.returns[:], self.lengths[:] = episodes["returns"], episodes["lengths"]
        self.go_on_from(trees.map_leaves(np.copy, episodes["obs"]), episodes["first"].copy())
        return []

    _why_not_restored = "The checkpoint has no state of a BatchedEnv: this simulator can't save one, or env.type has changed."

    def _close(self) -> None:
        if self._is_built:
            self._is_built = False
            self.env.close()
