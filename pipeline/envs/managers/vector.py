"""A Gymnasium `VectorEnv`, in any of its autoreset modes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Unpack

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from pipeline.data import trees
from pipeline.data.spaces import allocate, check_supported, children, conform, example_rows, from_tree, write_row
from pipeline.data.trees import Tree
from pipeline.envs.faults import CALL, CLOSE, CONSTRUCTOR, RESET, STEP, Alarm, BadData, Fault, Limits
from pipeline.envs.infos import VectorInfos
from pipeline.envs.manager import EnvManager, Episode, ManagerOptions, Ready, Timestep
from pipeline.envs.managers.vector_subenvs import VectorMember, failed_member
from pipeline.envs.workers import attributes
from pipeline.envs.workers.runner import ENV_ERRORS, LARGEST_FLOAT32, describe_nonfinite, located, whole_numbers
from pipeline.kernel.errors import UsageError


class _BadRow(BadData):
    def __init__(self, env_id: int, problem: BadData) -> None:
        super().__init__(str(problem))
        self.env_id = env_id


class VectorEnvManager(EnvManager):
    """Takes a function that builds a vector env, or the env itself, which then can't be rebuilt.

    In next-step mode an env spends a step on its reset. It is left out of `ready` and of the
    timestep for that step, so nothing made up is ever seen. A fault rebuilds all envs together.
    """

    def __init__(
        self,
        source: Callable[[], VectorEnv[Any, Any, Any]] | VectorEnv[Any, Any, Any],
        env_num: int | None = None,
        **options: Unpack[ManagerOptions],
    ) -> None:
        self._env: Any = None
        self._factory = partial(_hand_over, [source]) if isinstance(source, VectorEnv) else source
        self._is_given = isinstance(source, VectorEnv)
        if env_num is None:  # Only the env knows, so it is built now, and kept for the launch.
            self._env = self._factory()
            env_num = getattr(self._env, "num_envs", 1)
        super().__init__(env_num, **options)
        self._step_info: Any = None
        self._reset_info: tuple[Any, Any] = None, ()
        self._alarm = None if self._limits == Limits() else Alarm(self._limits)

    def _read_spaces(self) -> None:
        was_built = self._env is not None
        self._launch()
        if not (was_built or self._is_given):
            self._close()

    def _launch(self) -> None:
        while self._env is None:
            self._env = self._attempt(CONSTRUCTOR, self._factory)
        env = self._env
        if not isinstance(env, VectorEnv) or env.num_envs != self.env_num:
            raise UsageError(f"Expected a gymnasium.vector.VectorEnv of {self.env_num} envs, but got {env!r}.")
        self._known_spaces = env.single_observation_space, env.single_action_space
        for space in self._known_spaces:
            check_supported(space)
        if isinstance(inner := env.unwrapped, SyncVectorEnv):
            members = [each if isinstance(each, VectorMember) else VectorMember(each) for each in inner.envs]
            inner.envs = list(members)
            for member in members:  # Each gets the whole time limit.
                member.enter_phase = None if self._alarm is None else self._alarm.enter
        # The attribute comes first, because vector envs of one class may share their metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        self._mode = getattr(mode, "value", mode)
        self._totals, self._lengths, self._steps = np.zeros(self.env_num), *np.zeros((2, self.env_num), np.int64)

    def _reset(self, seeds: list[int] | None) -> Ready:
        # Native vector envs take one number only.
        seed: Any = seeds[0] if seeds and seeds == list(range(seeds[0], seeds[0] + self.env_num)) else seeds
        while (obs := self._attempt(RESET, partial(self._reset_all, seed))) is None:
            self._rebuild()
            seed = self._restart_seed(0)
        return Ready(self._ids, obs, np.ones(self.env_num, bool))

    def _reset_all(self, seed: Any) -> Tree:
        self._totals[:] = self._lengths[:] = 0
        self._actions = example_rows(self.action_space, self.env_num)
        self._resetting = self._all_false
        return self._following(self._env.reset(seed=seed), self._ids)

    def _following(self, result: tuple[Any, ...], env_ids: np.ndarray) -> Tree:
        """The observations of a reset, whose info now holds for these envs."""
        self._reset_info = result[-1], env_ids
        return self._checked(result[0])

    def ready_info(self, key: str) -> list[Any]:
        env_ids = self.ready.env_id
        info, were_reset = self._reset_info
        of_reset, of_step = (VectorInfos(each, self._ids, self.env_num) for each in (info, self._step_info))
        return [(of_reset if each in were_reset else of_step).following(each, key) for each in env_ids.tolist()]

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        action = conform(self.action_space, actions, len(ready.env_id))
        result: tuple[Timestep, Ready] | None = self._attempt(STEP, partial(self._advance, ready.env_id, action))
        if result is not None:
            return result
        self._rebuild()
        seed = self._restart_seed(0)
        following = self._reset(None if seed is None else list(range(seed, seed + self.env_num)))
        self._announce_cut(range(self.env_num))
        none, flags = self._ids[:0], self._all_false[:0]
        obs, reward = allocate(self.observation_space, 0), np.zeros(0, np.float32)
        return Timestep(none, obs, reward, flags, flags, flags, [], trees.take(action, none), []), following

    def _advance(self, env_ids: np.ndarray, action: Tree) -> tuple[Timestep, Ready]:
        everyone = len(env_ids) == self.env_num
        rows: Any = slice(None) if everyone else env_ids
        trees.assign(self._actions, rows, action)  # An env that is resetting ignores its stale action.
        raw_obs, reward, terminated, truncated, info = self._env.step(self._outgoing())
        self._step_info, self._reset_info = info, (None, ())
        self._lengths[rows] += 1
        self._steps[rows] += 1
        obs = following = self._checked(raw_obs)
        reward = self._checked_reward(reward)
        self._totals[rows] += reward[rows]
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        done = (terminated | truncated) & ~self._resetting
        ended = done.nonzero()[0]
        first, self._resetting, next_ids = self._resetting, self._all_false, self._ids
        finished = list(map(Episode, ended.tolist(), self._totals[ended].tolist(), self._lengths[ended].tolist()))
        if finished:
            if self._mode == "SameStep":
                obs, first = self._with_final_obs(obs, info, ended), done
            elif self._mode == "Disabled":
                following, first = self._with_resets(obs, done, ended), done
            elif len(ended) == self.env_num:  # No env is left to act, so the step that resets them is taken now.
                following, first = self._following(self._env.step(self._outgoing()), ended), done
            else:
                self._resetting, next_ids = done, (~done).nonzero()[0]
                following, first = trees.take(obs, next_ids), first[next_ids]
            self._totals[ended] = self._lengths[ended] = 0
        infos = VectorInfos(info, env_ids, self.env_num)
        flags = terminated[rows], truncated[rows], done[rows]
        obs = obs if everyone else trees.take(obs, env_ids)
        timestep = Timestep(env_ids, obs, reward[rows].astype(np.float32), *flags, infos, action, finished)
        return timestep, Ready(next_ids, following, first)

    def _outgoing(self) -> Any:
        return from_tree(self.action_space, trees.map_leaves(np.ndarray.copy, self._actions))

    def _with_final_obs(self, obs: Tree, info: Any, ended: np.ndarray) -> Tree:
        if "final_obs" not in info:
            raise BadData("it resets in the same step, but its info has no 'final_obs'")
        final, obs = info["final_obs"], trees.map_leaves(np.copy, obs)
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype.kind == "O"):
            for env_id in ended:
                write_row(self.observation_space, obs, env_id, final[env_id])
        else:
            trees.assign(obs, ended, trees.take(self._as_tree(self.observation_space, final, "obs"), ended))
        return self._finite(obs)

    def _with_resets(self, obs: Tree, done: np.ndarray, ended: np.ndarray) -> Tree:
        fresh = self._following(self._env.reset(options={"reset_mask": done.copy()}), ended)
        following = trees.map_leaves(np.copy, obs)
        trees.assign(following, ended, trees.take(fresh, ended))
        return following

    def _checked(self, raw_obs: Any) -> Tree:
        return self._finite(self._as_tree(self.observation_space, raw_obs, "obs"))

    def _as_tree(self, space: Any, batched: Any, field: str) -> Tree:
        if space.shape is None:
            return {str(key): self._as_tree(child, batched[key], f"{field}.{key}") for key, child in children(space)}
        array = np.array(batched, space.dtype if space.dtype.kind == "f" else None, order="C")
        if array.shape != (self.env_num, *space.shape):
            raise BadData(f"{field} has shape {array.shape}, but its space declares {(self.env_num, *space.shape)}")
        if array.dtype == space.dtype:
            return array
        with np.errstate(invalid="ignore"):
            cast = array.astype(space.dtype)
        for env_id in np.argwhere(cast != array)[:1, 0].tolist():
            try:
                whole_numbers(field, array[env_id], space.dtype)
            except BadData as error:
                raise self._bad_row(env_id, str(error)) from None
        return cast

    def _finite(self, obs: Tree) -> Tree:
        for field, leaf in trees.leaves(obs, "obs"):
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                env_id = int(np.argwhere(~np.isfinite(leaf))[0, 0])
                raise self._bad_row(env_id, describe_nonfinite(field, leaf[env_id]))
        return obs

    def _checked_reward(self, raw: Any) -> np.ndarray:
        reward = np.asarray(raw, np.float64)
        if reward.shape != (self.env_num,):
            raise BadData(f"reward has shape {reward.shape}, not {(self.env_num,)}")
        if not (fits := np.abs(reward) <= LARGEST_FLOAT32).all():
            raise self._bad_row(env_id := int(fits.argmin()), f"reward is {reward[env_id]}")
        return reward

    def _bad_row(self, env_id: int, problem: str) -> _BadRow:
        return _BadRow(env_id, located(problem, self._lengths[env_id], self._steps[env_id]))

    def _attempt(self, phase: str, work: Callable[[], Any]) -> Any:
        """The result, or None after a fault for which a restart is left."""
        try:
            with self._timed(phase):
                return work()
        except ENV_ERRORS as error:
            env_id, phase = (error.env_id, phase) if isinstance(error, _BadRow) else failed_member(error, phase)
            self._charge(env_id, Fault.of(error, phase))
            return None

    def _rebuild(self) -> None:
        self._close()
        self._launch()
        for (name, env_id), value in self._attributes.items():
            self._apply(partial(attributes.set_attribute, name, value), [env_id], is_replay=True)

    def _apply(self, function: Callable[[Any], Any], env_ids: list[int], is_replay: bool = False) -> list[Any]:
        inner = self._env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            return [self._call(env_id, partial(function, inner.envs[env_id])) for env_id in env_ids]
        if len(env_ids) < self.env_num and not is_replay:
            raise UsageError(f"{type(inner).__name__} can only be addressed as a whole. Leave out env_ids.")
        if isinstance(inner, AsyncVectorEnv):
            return list(self._call(None, partial(_apply_in_workers, inner, function)))
        return [self._call(None, partial(function, self._env))] * len(env_ids)

    def _call(self, env_id: int | None, work: Callable[[], Any]) -> Any:
        try:
            with self._timed(CALL):
                return work()
        except ENV_ERRORS as error:
            raise Fault.of(error, CALL).error(env_id) from None

    def _timed(self, phase: str) -> AbstractContextManager[None]:
        return nullcontext() if self._alarm is None else self._alarm.armed(phase)

    def _close(self) -> None:
        env, self._env = self._env, None
        if isinstance(env, VectorEnv):
            inner = env.unwrapped
            with suppress(*ENV_ERRORS), Alarm(self._limits).armed(CLOSE):
                env.close()
            for process in inner.processes if isinstance(inner, AsyncVectorEnv) else ():
                process.kill()
                process.join()


def _hand_over(remaining: list[Any]) -> Any:
    if not remaining:
        raise UsageError("This vector env has been closed. To launch or rebuild it, pass a function that builds it.")
    return remaining.pop()


def _apply_in_workers(env: AsyncVectorEnv, function: Any) -> list[Any]:
    """Its workers take names, not functions."""
    name, *rest = function.args
    if function.func is attributes.set_attribute:
        env.get_attr(name)
        env.set_attr(name, [rest[0]] * env.num_envs)
        return [None] * env.num_envs
    args, kwargs = rest or ((), {})
    return list(env.call(name, *args, **kwargs))
