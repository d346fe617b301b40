"""What the managers of separate envs share: requests to a backend, restarts, and joining the results."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Unpack

import numpy as np

from pipeline.data.spaces import Space, allocate, check_supported, conform, same_layout, split_rows
from pipeline.data.stacking import stack_dense
from pipeline.data.trees import Tree, assign, map_leaves, take
from pipeline.envs.faults import CALL, STEP, EnvError, Fault
from pipeline.envs.manager import EnvManager, Episode, ManagerOptions, Ready, Timestep
from pipeline.envs.workers import attributes
from pipeline.envs.workers.executor import Backend
from pipeline.envs.workers.runner import Outcome, Replayed
from pipeline.envs.workers.service import EnvFactory, OnRunner
from pipeline.kernel.errors import UsageError, log

FLOAT32 = np.dtype(np.float32)
_ALREADY_REVIVED = Fault(STEP, "it has been rebuilt", innocent=True)


class EnvPool(EnvManager):
    """Steps all envs in lockstep. Subclasses say where they run."""

    _why_not_restored = (
        "An env is restored by repeating its last reset and actions. Let it draw from self.np_random alone, and give "
        "it state_dict and load_state_dict for whatever else it carries from one episode to the next. Change "
        "its attributes between episodes only."
    )

    def __init__(self, env_fns: Sequence[EnvFactory], **options: Unpack[ManagerOptions]) -> None:
        if not isinstance(env_fns, Sequence) or not all(map(callable, env_fns)):
            raise UsageError("An env manager takes a list of functions that build envs, such as lambda: gym.make(...).")
        super().__init__(len(env_fns), **options)
        self._factories = list(env_fns)
        self._backend: Any = None
        self._replies: dict[int, Any] = {}  # In the order of their arrival.
        self._in_flight: set[int] = set()
        self._revived: dict[int, Tree] = {}  # The first observations of envs that a call found broken.
        self._join: Callable[[Sequence[Tree]], Tree] = stack_dense

    @abstractmethod
    def _make_backend(self) -> Backend: ...

    def _read_spaces(self) -> None:
        self._backend = self._make_backend()
        try:
            self._adopt_spaces(self._build([0]))
        finally:
            self._close()

    def _launch(self) -> None:
        self._backend = self._make_backend()
        self._adopt_spaces(self._build(range(self.env_num)))

    def _adopt_spaces(self, spaces: list[tuple[Space, Space]]) -> None:
        observation_space, action_space = spaces[0]
        check_supported(action_space)
        for env_id, (_, actions) in enumerate(spaces):
            if actions != action_space:
                raise UsageError(f"Env {env_id} has the action space {actions}, but env 0 has {action_space}.")
        self._check_observations([each for each, _ in spaces])
        self._known_spaces = observation_space, action_space

    def _check_observations(self, spaces: list[Space]) -> None:
        check_supported(spaces[0])
        for env_id, space in enumerate(spaces):
            if not same_layout(space, spaces[0]):
                raise UsageError(
                    f"Env {env_id} has the observation space {space}, but env 0 has {spaces[0]}. "
                    "Wrap the envs so that their shapes and dtypes agree."
                )
        self._join = stack_dense if spaces[0].shape is None else partial(np.array, dtype=spaces[0].dtype)

    def _reset(self, seeds: list[int] | None) -> Ready:
        return Ready(self._ids, self._join(self._first_observations(seeds)), np.ones(self.env_num, bool))

    def _first_observations(self, seeds: list[int] | None) -> list[Tree]:
        self._await(range(self.env_num))  # Steps that are under way belong to episodes that end here.
        firsts = {
            env_id: reply for env_id, reply in self._replies.items() if type(reply) is Fault and not reply.innocent
        }
        self._replies.clear()
        self._revived.clear()
        firsts |= self._request(
            "reset", {env_id: seeds and seeds[env_id] for env_id in range(self.env_num) if env_id not in firsts}
        )
        self._charge_all(firsts)
        return [self._revive(env_id) if type(first) is Fault else first for env_id, first in sorted(firsts.items())]

    def _step(self, ready: Ready, actions: Tree) -> tuple[Timestep, Ready]:
        action = conform(self.action_space, actions, self.env_num)
        outcomes = self._request("step", dict(enumerate(split_rows(self.action_space, action))))
        return self._settle(list(outcomes.values()), action)

    def _settle(self, outcomes: list[Any], action: Tree) -> tuple[Timestep, Ready]:
        """The lockstep result, from each env's outcome or fault."""
        if any(type(each) is Fault or (each[5] and type(each[5][2]) is Fault) for each in outcomes):
            timestep, following = self._digest(dict(enumerate(outcomes)), action)
            members, firsts = zip(*following.values(), strict=True)
            return timestep, Ready(self._ids, self._join(members), np.array(firsts))
        timestep = self._timestep(self._ids, outcomes, action)
        obs = map_leaves(np.ndarray.copy, timestep.obs)
        for env_id, _, _ in timestep.finished:
            assign(obs, env_id, outcomes[env_id][5][2])
        return timestep, Ready(self._ids, obs, timestep.done)

    def _digest(self, outcomes: dict[int, Any], actions: Tree) -> tuple[Timestep, dict[int, tuple[Tree, bool]]]:
        """The good steps; and for each env, once the failed ones are rebuilt, its next observation and whether
        that is an episode's first. `actions` has a row for every env."""
        following: dict[int, Any] = {}
        for env_id, outcome in outcomes.items():
            if type(outcome) is Fault:
                following[env_id] = outcome
            else:
                following[env_id] = outcome[0] if outcome[5] is None else outcome[5][2]
        self._charge_all(following)
        good = {env_id: outcome for env_id, outcome in outcomes.items() if type(outcome) is not Fault}
        for env_id, obs in following.items():
            is_first = env_id not in good or good[env_id][5] is not None
            following[env_id] = (self._revive(env_id) if type(obs) is Fault else obs), is_first
        if len(good) == self.env_num:
            return self._timestep(self._ids, list(good.values()), actions), following
        if len(good) < len(outcomes):
            self._announce_cut([env_id for env_id in outcomes if env_id not in good])
        env_ids = np.array(list(good), np.intp)
        return self._timestep(env_ids, list(good.values()), take(actions, env_ids)), following

    def _timestep(self, env_ids: np.ndarray, outcomes: Sequence[Outcome], action: Tree) -> Timestep:
        if not outcomes:
            nothing = np.zeros(0, bool)
            return Timestep(env_ids, self._no_rows(), np.zeros(0, FLOAT32), nothing, nothing, nothing, [], action, [])
        members, rewards, terminals, cuts, infos, endings = zip(*outcomes)  # noqa: B905
        obs, reward = self._join(members), np.array(rewards, FLOAT32)
        if not any(endings):
            flags = self._all_false if env_ids is self._ids else self._all_false[: len(env_ids)]
            return Timestep(env_ids, obs, reward, flags, flags, flags, infos, action, ())
        terminated, truncated = np.array(terminals), np.array(cuts)
        finished = [Episode(env_id, *end[:2]) for env_id, end in zip(env_ids.tolist(), endings, strict=True) if end]
        return Timestep(env_ids, obs, reward, terminated, truncated, terminated | truncated, infos, action, finished)

    def _no_rows(self) -> Tree:
        return allocate(self.observation_space, 0)

    def _apply(self, function: Callable[[Any], Any] | OnRunner, env_ids: list[int]) -> list[Any]:
        self._await(env_ids)  # Steps that are under way finish first, and are kept for `recv`.
        unread, self._replies = self._replies, {}
        try:
            broken = {env_id: reply for env_id, reply in unread.items() if env_id in env_ids and _is_new_fault(reply)}
            results = self._request("call", {env_id: function for env_id in env_ids if env_id not in broken}) | broken
            for env_id in env_ids:
                while type(fault := results[env_id]) is Fault and (fault.lost or fault.phase != CALL):
                    self._charge(env_id, fault)
                    self._revived.pop(env_id, None)
                    self._revived[env_id] = self._revive(env_id)  # Its next step reports the cut.
                    if env_id in broken:
                        unread[env_id] = _ALREADY_REVIVED
                    if fault.phase == CALL:  # The call itself did that, and would do it again.
                        break
                    results |= self._request("call", {env_id: function})
        finally:
            if not self.closed:
                self._replies = unread | self._replies
        for env_id in env_ids:
            if type(results[env_id]) is Fault:
                raise results[env_id].error(env_id)
        return [results[env_id] for env_id in env_ids]

    def ready_info(self, key: str) -> list[Any]:
        return self._apply(OnRunner("info_entry", (key,)), self.ready.env_id.tolist())

    def lasting_state(self) -> list[Any]:
        return [] if self.closed else self._apply(OnRunner("lasting_state"), list(range(self.env_num)))

    def load_lasting_state(self, states: list[Any]) -> None:
        for env_id, state in enumerate(states[: self.env_num]):
            if state:
                self._apply(OnRunner("load_lasting_state", (state,)), self._chosen([env_id]))

    def _episode_states(self, ready: Ready) -> dict[str, Any]:
        try:
            runners = self._apply(OnRunner("state_dict"), list(range(self.env_num)))
        except EnvError:
            if self.closed:  # Otherwise the env was rebuilt, and the run goes on.
                raise
            return {}
        runners = [None if env_id in self._revived else state for env_id, state in enumerate(runners)]
        return {"runners": runners, "obs": ready.obs, "first": ready.first}

    def _restore_episodes(self, episodes: dict[str, Any]) -> list[int]:
        if not episodes:
            return list(range(self.env_num))
        obs, first = map_leaves(np.copy, episodes["obs"]), episodes["first"].copy()
        replays = {
            env_id: OnRunner("replay", (state, map_leaves(itemgetter(env_id), obs)))
            for env_id, state in enumerate(episodes["runners"])
            if state is not None
        }
        results = self._request("call", replays)
        if unsure := [env_id for env_id, result in results.items() if result is Replayed.OTHER_REWARDS]:
            log.warning("Envs %s are back at their observations, but paid other rewards on the way there.", unsure)
        lost = [
            each for each in range(self.env_num) if results.get(each) not in (Replayed.SAME, Replayed.OTHER_REWARDS)
        ]
        for env_id in lost:
            reply = results.get(env_id)
            if type(reply) is not Fault:
                reply = self._request("reset", {env_id: self._seeds and self._seeds[env_id]})[env_id]
            self._charge_all({env_id: reply})
            assign(obs, env_id, self._revive(env_id) if type(reply) is Fault else reply)
        first[lost] = True
        self._ready = Ready(self._ids, obs, first)
        return lost

    def _close(self) -> None:
        backend, self._backend = self._backend, None
        self._replies.clear()
        self._in_flight.clear()
        self._revived.clear()
        if backend is not None:
            backend.close()

    def _send(self, method: str, arguments: dict[int, Any]) -> None:
        if self._revived and method == "step":  # These actions were chosen for episodes that are gone.
            self._replies |= dict.fromkeys(arguments.keys() & self._revived.keys(), _ALREADY_REVIVED)
            arguments = {env_id: action for env_id, action in arguments.items() if env_id not in self._revived}
        self._backend.send(method, arguments)
        self._in_flight.update(arguments)

    def _pump(self, timeout: float | None) -> None:
        for env_id, reply in self._backend.wait(timeout):
            self._replies[env_id] = reply
            self._in_flight.discard(env_id)

    def _await(self, env_ids: Collection[int]) -> None:
        while not self._in_flight.isdisjoint(env_ids):
            self._pump(None)

    def _request(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """Send, and wait for these envs' replies."""
        self._send(method, arguments)
        return self._replies_of(arguments)

    def _replies_of(self, env_ids: Collection[int]) -> dict[int, Any]:
        self._await(env_ids)
        return {env_id: self._replies.pop(env_id) for env_id in env_ids}

    def _charge_all(self, replies: dict[int, Any]) -> None:
        for env_id, reply in replies.items():
            if type(reply) is Fault:
                self._charge(env_id, reply)

    def _build(self, env_ids: Sequence[int]) -> list[tuple[Space, Space]]:
        spaces: dict[int, Any] = {}
        while missing := [env_id for env_id in env_ids if env_id not in spaces]:
            replies = self._request("build", {env_id: self._factories[env_id] for env_id in missing})
            self._charge_all(replies)
            spaces |= {env_id: reply for env_id, reply in replies.items() if type(reply) is not Fault}
        return [spaces[env_id] for env_id in env_ids]

    def _revive(self, env_id: int) -> Tree:
        """Rebuild an env whose fault has been charged. Returns its first observation."""
        if env_id in self._revived:
            return self._revived.pop(env_id)
        while True:
            self._build([env_id])
            assigned = [(name, value) for (name, owner), value in self._attributes.items() if owner == env_id]
            requests = [("call", partial(attributes.set_attribute, *attribute)) for attribute in assigned]
            for method, argument in [*requests, ("reset", self._restart_seed(env_id))]:
                reply = self._request(method, {env_id: argument})[env_id]
                if type(reply) is Fault:
                    self._charge(env_id, reply)
                    break
            else:
                return reply


def _is_new_fault(reply: Any) -> bool:
    return type(reply) is Fault and reply is not _ALREADY_REVIVED
