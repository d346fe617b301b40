"""What a worker process runs: it serves its manager's requests until the manager closes the channel."""

import os
import pickle
import signal
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import split_rows
from pipeline.envs.faults import CALL, IMPORT, INIT_FN, STEP, Fault
from pipeline.envs.workers.channel import PLAIN, STEP_ALL, Channel, dumps
from pipeline.envs.workers.runner import ENV_ERRORS
from pipeline.envs.workers.service import EnvService, Replies
from pipeline.envs.workers.shared_memory import Activity, StepTables

_NUMPY_FLOATS = frozenset([np.float32, np.float64])


class Worker:
    def __init__(self, channel: Channel, activity: Activity, memory: int) -> None:
        self._channel, self._activity, self._memory = channel, activity, memory
        self._service = EnvService(activity.report)
        self._tables: StepTables | None = None
        self._init_fn: bytes | None = None

    def serve(self) -> None:
        while True:
            self._activity.rest()
            for message in self._channel.receive():
                if message == STEP_ALL and self._tables is not None:
                    self._step_all(self._tables)
                    continue
                method, arguments = pickle.loads(message)
                if method == "quit":
                    self._service.close_all()
                    return
                if method == "init":
                    self._init_fn = arguments
                elif method == "share":
                    self._tables = StepTables(self._memory, *pickle.loads(arguments))
                elif method == "step":
                    self._send_steps(self._service.handle(method, arguments))
                else:
                    for env_id, argument in arguments.items():
                        self._send_result(env_id, self._handle(method, env_id, argument))

    def _send(self, payload: bytes) -> None:
        self._activity.rest()  # A long reply may wait for the learner, which is not the env's time.
        self._channel.send(payload)

    def _handle(self, method: str, env_id: int, pickled: bytes) -> Any:
        phase = IMPORT
        try:
            if self._init_fn is not None:
                self._activity.report(env_id, phase)
                init_fn = pickle.loads(self._init_fn)
                self._activity.report(env_id, phase := INIT_FN)
                init_fn()
                self._init_fn = None
            self._activity.report(env_id, phase := IMPORT)
            argument = pickle.loads(pickled)
        except ENV_ERRORS as error:
            return Fault.of(error, phase)
        return self._service.handle(method, {env_id: argument})[0][1]

    def _send_result(self, env_id: int, result: Any) -> None:
        try:
            payload = dumps(("result", [(env_id, dumps(result))]))
        except Exception as error:
            payload = dumps(("result", [(env_id, dumps(Fault(CALL, f"its result can't leave the worker: {error}")))]))
        self._send(payload)

    def _step_all(self, tables: StepTables) -> None:
        """What a "step" request does, in one loop: between costly env steps, every call starts with cold caches."""
        actions, obs, rewards = tables.action, tables.obs, tables.reward_view
        actions = split_rows(tables.action_space, actions) if type(actions) is dict else actions.copy()
        replies, infos, report = [], [], self._activity.report
        for env_id, runner in self._service.runners.items():
            report(env_id, STEP)
            try:
                outcome: Any = runner.step(actions[env_id])
            except ENV_ERRORS as error:
                outcome = Fault.of(error, STEP)
            else:
                if outcome[5] is None:
                    trees.assign(obs, env_id, outcome[0])
                    rewards[env_id] = outcome[1]
                    infos.append(outcome[4])
            replies.append((env_id, outcome))
        if len(infos) == len(replies):
            self._send(PLAIN + _packed(infos))
        else:
            self._send_steps(replies)

    def _send_steps(self, replies: Replies) -> None:
        steps: Replies = []
        infos: list[Any] = []
        for env_id, outcome in replies:
            info = None
            if type(outcome) is not Fault:
                obs, reward, terminated, truncated, info, ending = outcome
                if self._tables is not None:
                    trees.assign(self._tables.obs, env_id, obs)
                outcome = (obs if self._tables is None else None, reward, terminated, truncated, ending)
            steps.append((env_id, outcome))
            infos.append(info)
        self._send(dumps((STEP, (steps, _packed(infos)))))


def _packed(infos: list[Any]) -> bytes:
    # NumPy's floats take twenty times as long to pickle as Python's.
    infos = [
        {key: float(x) if type(x) in _NUMPY_FLOATS else x for key, x in info.items()} if type(info) is dict else info
        for info in infos
    ]
    try:
        return dumps(infos)
    except Exception:
        return dumps([_portable(info) for info in infos])


def _portable(value: Any) -> Any:
    """`value`, with a description in place of whatever can't be pickled."""
    if isinstance(value, Mapping):
        return {_portable(key): _portable(child) for key, child in value.items()}
    try:
        dumps(value)
    except Exception:
        return f"<{type(value).__name__} that can't leave its worker>"
    return value


def main(requests: int, replies: int, activity: int, memory: int, *cpus: int) -> None:
    if cpus:
        os.sched_setaffinity(0, cpus)
    try:
        Worker(Channel(requests, replies), Activity(activity), memory).serve()
    except EOFError:
        os.killpg(0, signal.SIGKILL)
